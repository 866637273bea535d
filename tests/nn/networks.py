"""One small classifier of each family, and a way to see the maps that its own pooling gets."""

import copy
import functools
from functools import partial

import timm
import torch
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig

SIDE = 64
_VIT = {"img_size": SIDE, "embed_dim": 16, "depth": 2, "num_heads": 2}
_SWIN = {"embed_dim": 8, "depths": [1, 2, 1], "num_heads": [1, 2, 2]}
_DENSE = {"growth_rate": 4, "block_config": (1, 2, 1, 1)}


def _timm(name, **settings):
    return partial(timm.create_model, name, **settings)


def _vgg():
    return models.vgg.make_layers([4, "M", 8, "M", 8, 8, "M", 16, "M"], batch_norm=True)


def _torchvision_vgg(num_classes):
    with torch.device("meta"):  # Its classifier has 120 million weights.
        net = models.VGG(_vgg(), init_weights=False)
    net.features, net.classifier = _vgg(), torch.nn.Sequential(torch.nn.Linear(16 * 7 * 7, num_classes))
    return net


def _timm_vgg(num_classes):
    net = timm.models.VGG([4, "M", 8, "M", 8, 8, "M", 16, "M"], num_classes=num_classes, mlp_ratio=0.01)
    net.pretrained_cfg = {"input_size": (3, SIDE, SIDE)}
    return net


# Each has the module whose input is pooled; for a transformer, the one whose output is, and its count of extra tokens.
NETWORKS = {
    "timm-resnet": (_timm("test_resnet"), "global_pool"),
    "timm-vgg": (_timm_vgg, "pre_logits"),
    "timm-densenet": (_timm("densenet121", **_DENSE), "global_pool"),
    "timm-efficientnet": (_timm("test_efficientnet"), "global_pool"),
    "timm-mobilenetv2": (_timm("mobilenetv2_035"), "global_pool"),
    "timm-mobilenetv3": (_timm("mobilenetv3_small_050"), "global_pool"),
    "timm-convnext": (_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)), "head"),
    "timm-swin": (_timm("swin_tiny_patch4_window7_224", img_size=SIDE, window_size=4, **_SWIN), "head"),
    "timm-vit": (_timm("vit_tiny_patch16_224", **_VIT), "norm", 1),
    "timm-vit-distilled": (_timm("deit_tiny_distilled_patch16_224", **_VIT), "norm", 2),
    "timm-vit-registers": (_timm("vit_small_patch14_reg4_dinov2", patch_size=16, **_VIT), "norm", 5),
    "timm-vit-averaged": (_timm("vit_wee_patch16_reg1_gap_256", **_VIT), "norm", 1),
    "torchvision-resnet": (partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]), "avgpool"),
    "torchvision-vgg": (_torchvision_vgg, "avgpool"),
    "torchvision-densenet": (partial(models.DenseNet, num_init_features=8, **_DENSE), None),
    "torchvision-efficientnet": (
        partial(models.EfficientNet, [MBConvConfig(2, 3, 2, 8, 8, 1)] * 3, 0.1, 0, last_channel=16),
        "avgpool",
    ),
    "torchvision-mobilenetv2": (partial(models.mobilenet_v2, width_mult=0.1), None),
    "torchvision-mobilenetv3": (partial(models.mobilenet_v3_small, width_mult=0.25), "avgpool"),
    "torchvision-convnext": (
        partial(models.ConvNeXt, [CNBlockConfig(8, 8, 1), CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]),
        "avgpool",
    ),
    "torchvision-swin": (partial(models.SwinTransformer, [4, 4], window_size=[4, 4], **_SWIN), "avgpool"),
    "torchvision-vit": (partial(models.VisionTransformer, SIDE, 16, 2, 2, 16, 32), "encoder", 1),
}


def transformers_network(kind, head=False, **settings):
    """A tiny Hugging Face model, bare or as a classifier."""
    import transformers

    tiny = {"image_size": SIDE, "patch_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {
        "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8, 12, 16], "depths": [1] * 4, "layer_type": "basic"},
        "swin": {"image_size": SIDE, "window_size": 4, **_SWIN},
    }.get(kind, tiny | {"intermediate_size": 16, "initializer_range": 0.3})
    config = transformers.AutoConfig.for_model(kind, num_labels=5, **sizes | settings)
    return (transformers.AutoModelForImageClassification if head else transformers.AutoModel).from_config(config).eval()


@functools.cache
def _network(name):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        net = NETWORKS[name][0](num_classes=5)
        # Branches that start at zero would hide wrong wiring, and BatchNorm's first statistics let activations vanish.
        for parameter in net.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, SIDE, SIDE)], net)
    return net.eval()


def network(name):
    return copy.deepcopy(_network(name))


def pooled_maps(name, net, x):
    """The ``(B, C, H, W)`` maps that reach the pooling when the classifier runs as its makers wrote it."""
    _, where, *extra_tokens = NETWORKS[name]
    seen = []
    # Where pooling is a function call, it takes the output of ``features``, which DenseNet first rectifies in place.
    hook = net.get_submodule(where or "features").register_forward_hook(
        lambda _, given, output: seen.append(output if extra_tokens or not where else given[0])
    )
    with hook:
        net(x)
    if extra_tokens:
        return seen[0][:, extra_tokens[0] :].mT.unflatten(2, (x.shape[2] // 16, -1))
    return seen[0].permute(0, 3, 1, 2) if name == "timm-swin" else seen[0]
