"""Three of the networks as a Flax user would write them, with random weights. They show what XLA costs."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.fresh import training_step


class Bert(nn.Module):
    """MiniLM."""

    @nn.compact
    def __call__(self, words, mask, types):
        positions = jnp.arange(words.shape[1])[None]
        x = nn.LayerNorm()(
            nn.Embed(30522, 384)(words) + nn.Embed(512, 384)(positions) + nn.Embed(2, 384)(types)
        )
        for _ in range(6):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(12)(x, mask=mask[:, None, None] > 0))
            x = nn.LayerNorm()(x + nn.Dense(384)(nn.gelu(nn.Dense(1536)(x), approximate=False)))
        return x


class ResNet(nn.Module):
    """ResNet-50 with its norms folded into the convolutions, as the file has it."""

    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(64, (7, 7), 2, 3)(jnp.moveaxis(images, 1, -1)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(depth):
                stride = 2 if block == 0 and width > 64 else 1
                y = nn.relu(nn.Conv(width, (3, 3), stride, 1)(nn.relu(nn.Conv(width, (1, 1))(x))))
                shortcut = x if block else nn.Conv(4 * width, (1, 1), stride)(x)
                x = nn.relu(shortcut + nn.Conv(4 * width, (1, 1))(y))
        return nn.Dense(1000)(x.mean((1, 2)))


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.LayerNorm()(nn.Conv(48, (4, 4), 4)(jnp.moveaxis(images, 1, -1)))
        for width, depth in ((48, 2), (96, 2), (192, 6), (384, 2)):
            x = x if width == x.shape[-1] else nn.Conv(width, (2, 2), 2)(nn.LayerNorm()(x))
            for block in range(depth):
                y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
                y = nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y), approximate=False))
                x += (
                    y * self.param(f"scale_{width}_{block}", nn.initializers.ones, (width,))[None, None, None]
                )
        return nn.Dense(2)(nn.LayerNorm()(x.mean((1, 2))))


NETWORKS = {"minilm": Bert, "resnet-50": ResNet, "convnext": ConvNeXt}


def step_and_params(name, inputs):
    network = NETWORKS[name]()
    return training_step(network), jax.jit(network.init)(jax.random.key(0), *inputs)
