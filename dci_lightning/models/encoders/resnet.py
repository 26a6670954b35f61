"""A faster forward pass, with the same result, for open_clip's ModifiedResNet."""

import torch
from open_clip.modified_resnet import AttentionPool2d, Bottleneck, ModifiedResNet
from torch import Tensor, nn
from torch.nn import functional as F


def encode_resnet(resnet: ModifiedResNet, images: Tensor) -> tuple[Tensor, Tensor]:
    """The pooled feature and the last feature map."""
    x = images
    for conv, norm in ((resnet.conv1, resnet.bn1), (resnet.conv2, resnet.bn2), (resnet.conv3, resnet.bn3)):
        x = _apply_conv_norm(x, conv, norm).relu_()
    x = resnet.avgpool(x)
    for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4):
        x = _apply_bottleneck(x, block)
    return _apply_attention_pool(x, resnet.attnpool), x


def _apply_conv_norm(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """With fixed statistics, batch norm folds into the kernel and never touches the activations."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = conv.weight * scale[:, None, None, None]
    return F.conv2d(x, weight, norm.bias - norm.running_mean * scale, conv.stride, conv.padding)


def _apply_bottleneck(x: Tensor, block: Bottleneck) -> Tensor:
    out = _apply_conv_norm(x, block.conv1, block.bn1).relu_()
    out = _apply_conv_norm(out, block.conv2, block.bn2).relu_()
    out = _apply_conv_norm(block.avgpool(out), block.conv3, block.bn3)
    if block.downsample is not None:
        pool, conv, norm = block.downsample
        x = _apply_conv_norm(pool(x) if block.stride > 1 else x, conv, norm)
    return out.add_(x).relu_()


def _apply_attention_pool(feature_map: Tensor, pool: AttentionPool2d) -> Tensor:
    """Only the first query's output is used, so only that query is computed."""
    patches = feature_map.flatten(2).transpose(1, 2)
    x = torch.cat([patches.mean(1, keepdim=True), patches], 1) + pool.positional_embedding

    def project_heads(projection: nn.Module, tokens: Tensor) -> Tensor:
        return projection(tokens).unflatten(2, (pool.num_heads, -1)).transpose(1, 2)

    pooled = F.scaled_dot_product_attention(
        project_heads(pool.q_proj, x[:, :1]), project_heads(pool.k_proj, x), project_heads(pool.v_proj, x)
    )
    return pool.c_proj(pooled.flatten(1))
