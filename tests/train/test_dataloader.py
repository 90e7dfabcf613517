import subprocess
import sys

import pytest

# A GPU's loader, which needs no GPU until a batch is moved to it.
UNGUARDED_SCRIPT = """
import sys, torch
from flawline.imaging.preprocess import InputSpec
from flawline.data.run_dataset import prepare_dataset
from flawline.models.config import MODELS, ModelConfig
from flawline.train.augment import AugmentedDataset
from flawline.train.dataloader import BatchLoader
from flawline.train.device import DeviceContext
from flawline.train.settings import AugmentationSettings

print("started", flush=True)
data, spec = prepare_dataset(sys.argv[1]), InputSpec(height=96, width=96, channels=1)
config = ModelConfig(family="nano", architecture=MODELS["nano"], classes=data.classes, input=spec)
images = AugmentedDataset(data.get_split("train"), config, AugmentationSettings(), 0)
torch.Tensor.to = lambda tensor, *_, **__: tensor
torch.accelerator.is_available = lambda: False
devices = [DeviceContext(torch.device(name), torch.float32) for name in ("cuda", "cpu")]
epochs = [BatchLoader(images, 8, 0, context).iterate_epoch(0, False) for context in devices]
print(all(torch.equal(*pair) for both in zip(*epochs, strict=True) for pair in zip(*both)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_batch_loader_workers_give_same_batches_without_rerunning_script(synthetic_dataset, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    process = subprocess.run([sys.executable, script, synthetic_dataset], capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["started", "True"], process.stderr[-2000:]
