"""`python brief_uses.py PACKAGE [--patched]` imports one package and does a little of its real work."""

import sys

import torch


def descends(model, loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0], losses


def accelerate():
    from accelerate import Accelerator

    model = Accelerator(cpu=True).prepare(torch.nn.Linear(2, 1))
    descends(model, lambda: model(torch.ones(2)).square().sum())


def deepspeed():
    from deepspeed.moe.sharded_moe import top1gating

    dispatched = top1gating(torch.eye(4), capacity_factor=1.0, min_capacity=1, use_rts=False)[2]
    assert dispatched.sum(-1).tolist() == torch.eye(4).tolist()


def e3nn():
    # It loads a file of constants that holds slices, which torch.load refuses from 2.6 on.
    with torch.serialization.safe_globals([slice]):
        from e3nn import o3

    layer, x = o3.Linear("2x0e + 1x1o", "1x0e + 1x1o"), torch.randn(3, 5)
    descends(layer, lambda: layer(x).square().sum())


def gpytorch():
    from gpytorch.kernels import RBFKernel

    kernel, target = RBFKernel()(torch.arange(4.0)).add_jitter(0.1), torch.ones(4, 1)
    torch.testing.assert_close(kernel.to_dense() @ kernel.solve(target), target)


def ignite():
    from ignite.engine import create_supervised_trainer
    from ignite.handlers import ReduceLROnPlateauScheduler

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ReduceLROnPlateauScheduler(optimizer, "loss")
    trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    assert trainer.run([(torch.ones(2), torch.ones(1))], max_epochs=20).output < 1e-3


def kornia():
    from kornia.geometry import rotate

    image = torch.rand(1, 1, 5, 5)
    torch.testing.assert_close(rotate(image, torch.tensor([180.0])), image.flip(-1, -2), atol=1e-4, rtol=0)


def monai():
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet

    model, image = UNet(2, 1, 1, channels=(2, 4), strides=(2,)), torch.rand(1, 1, 8, 8)
    descends(model, lambda: DiceLoss(sigmoid=True)(model(image), image.round()))


def pyro():
    from pyro import distributions, get_param_store, infer, optim, param, sample

    def model():
        sample("x", distributions.Normal(param("mean", torch.tensor(0.0)), 1.0), obs=torch.tensor(2.0))

    inference = infer.SVI(model, lambda: None, optim.SGD({"lr": 0.5}), infer.JitTrace_ELBO())
    for _ in range(20):
        inference.step()
    assert abs(get_param_store()["mean"] - 2) < 0.01


def pytorch_lightning():
    from pytorch_lightning import Trainer
    from pytorch_lightning.demos.boring_classes import BoringModel

    model, x = BoringModel(), torch.ones(32)
    Trainer(max_steps=2, logger=False, enable_checkpointing=False, accelerator="cpu").fit(model)
    torch.testing.assert_close(model.to_torchscript()(x), model(x))


def timm():
    from timm import create_model

    model, images = create_model("test_resnet", num_classes=2), torch.rand(2, 3, 32, 32)
    descends(model, lambda: torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1])))


def torch_geometric():
    from torch_geometric.nn import GCNConv

    layer, nodes, edges = GCNConv(2, 2), torch.rand(3, 2), torch.tensor([[0, 1], [1, 2]])
    descends(layer, lambda: layer(nodes, edges).square().sum())


def torchmetrics():
    from torchmetrics.classification import BinaryAccuracy

    assert BinaryAccuracy()(torch.tensor([1, 0, 1, 1]), torch.tensor([1, 0, 0, 1])) == 0.75


def transformers():
    from transformers import DebertaV2Config, DebertaV2ForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model, tokens = DebertaV2ForMaskedLM(DebertaV2Config(vocab_size=9, **sizes)).eval(), torch.arange(9)[None]
    descends(model, lambda: model(tokens, labels=tokens).loss)


USES = {
    use.__name__: use
    for use in [
        accelerate,
        deepspeed,
        e3nn,
        gpytorch,
        ignite,
        kornia,
        monai,
        pyro,
        pytorch_lightning,
        timm,
        torch_geometric,
        torchmetrics,
        transformers,
    ]
}

if __name__ == "__main__":
    if "--patched" in sys.argv:
        import compat

        compat.apply_all()
    torch.manual_seed(0)
    USES[sys.argv[1]]()
