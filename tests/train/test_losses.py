import numpy as np

from flawline.train.augment import TrainingSample
from flawline.train.dataloader import collate_samples
from flawline.train.losses import ModelWithLoss
from tests.support.factories import make_model


def test_model_with_loss_lowers_scores_on_clean_batch():
    network = make_model().train()
    pixels, targets = collate_samples(
        [TrainingSample(np.full((64, 64, 1), n, np.uint8), np.zeros((0, 5))) for n in (90, 140)]
    )
    loss = ModelWithLoss(network)(pixels, targets)
    loss.backward()
    assert loss.isfinite()
    assert (network.head.class_predictors[0].bias.grad > 0).all()
