import torch

from flawline.train import muon


def test_orthogonalize_matrices_equalizes_singular_values():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(
        muon.orthogonalize_matrices(torch.randn(2, 8, 64) * torch.logspace(0, -1.5, 8)[:, None])
    )
    assert 0.6 < values.min() <= values.max() < 1.3


def test_muon_padded_batch_matches_separate_updates(monkeypatch):
    def take_step():
        torch.manual_seed(0)
        shapes = (8, 4, 3, 3), (40, 8, 1, 1), (12, 16, 1, 1)
        kernels = [torch.randn(shape).to(memory_format=torch.channels_last) for shape in shapes]
        for kernel in kernels:
            kernel.grad = torch.randn_like(kernel)
        optimizer = muon.Muon(kernels, 0.05, torch.float32)
        optimizer.param_groups[0]["lr"] = torch.tensor(1.0)
        optimizer.step()
        return kernels

    separate = take_step()
    monkeypatch.setattr(muon, "_get_stack_key", lambda _: ())
    torch.testing.assert_close(take_step(), separate, atol=1e-4, rtol=0)
