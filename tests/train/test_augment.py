import cv2
import numpy as np

from flawline.imaging.images import write_image
from flawline.imaging.preprocess import InputSpec
from flawline.models.config import MODELS, ModelConfig
from flawline.train.augment import AugmentedDataset, SampleKey
from flawline.train.settings import AugmentationSettings
from tests.support.factories import make_sample


def test_augmented_dataset_keeps_contrast_of_fine_texture(tmp_path):
    texture = cv2.blur(np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8), (2, 2))
    write_image(tmp_path / "texture.png", texture)
    sample = make_sample([[10, 10, 60, 60]], "a", tmp_path / "texture.png", (128, 128))
    spec = InputSpec(height=128, width=128, channels=1)
    config = ModelConfig(family="nano", architecture=MODELS["nano"], classes=["a"], input=spec)
    dataset = AugmentedDataset([sample], config, AugmentationSettings(mosaic=0, brightness=0, contrast=0), seed=0)
    contrasts = [dataset[SampleKey(0, epoch, False)].pixels[32:96, 32:96].std() for epoch in range(20)]
    assert 0.95 < np.mean(contrasts) / texture.std() < 1.05  # bilinear sampling gives 0.84
