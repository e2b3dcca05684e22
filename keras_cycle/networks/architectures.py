"""The sizes of the ResNeXt networks in each preset."""

import dataclasses
from typing import NamedTuple


class Block(NamedTuple):
    """The arguments of one `ResNeXtBlock`."""

    inner_filters: int
    filters: int
    groups: int
    strides: int = 1


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A generator, an encoder and a critic.

    Attributes:
        stem: Width after the first convolutions.
        stem_strides: Their stride. A generator's last layer undoes it.
        kernel_size: Side of the grouped convolutions' kernels.
        encoder_head: Widths of the encoder's hidden dense layers.
        critic_head: The same for the critic.
        flatten_side: Strided blocks are added until no side is longer, so that the dense
            layers stay small for targets of any size.
        normalization: As for `ResNeXtBlock`. Critics use layer normalisation in place of batch.
        tanh: Whether the generator ends in tanh, which cannot reach the largest residuals.
    """

    stem: int
    generator: tuple[Block, ...]
    encoder: tuple[Block, ...]
    critic: tuple[Block, ...]
    encoder_head: tuple[int, ...]
    critic_head: tuple[int, ...]
    stem_strides: int = 2
    kernel_size: int = 3
    flatten_side: int = 7
    normalization: str | None = "layer"
    tanh: bool = False


_WIDE_BLOCK = Block(512, 512, 32)
_NARROWING_BLOCKS = (Block(512, 256, 16), Block(256, 128, 8))

ARCHITECTURES = {
    "tiny": Architecture(
        stem=16,
        generator=(Block(8, 16, 2),),
        encoder=(Block(8, 8, 2),),
        critic=(Block(8, 8, 2),),
        encoder_head=(),
        critic_head=(16,),
    ),
    "small": Architecture(
        stem=48,
        generator=(Block(32, 48, 2), Block(32, 48, 2), Block(32, 48, 2)),
        encoder=(Block(32, 16, 2),),
        critic=(Block(32, 16, 2),),
        encoder_head=(128,),
        critic_head=(64,),
    ),
    "paper": Architecture(
        stem=512,
        generator=(
            *[_WIDE_BLOCK] * 3,
            _NARROWING_BLOCKS[0],
            *[Block(256, 256, 16)] * 2,
            _NARROWING_BLOCKS[1],
            Block(128, 64, 4),
            Block(64, 32, 2),
        ),
        encoder=(
            Block(512, 512, 64),
            _WIDE_BLOCK,
            Block(512, 512, 32, 2),
            *_NARROWING_BLOCKS,
            Block(256, 32, 2),
        ),
        critic=(*[_WIDE_BLOCK] * 3, *_NARROWING_BLOCKS, Block(128, 8, 1)),
        encoder_head=(200,),
        critic_head=(96, 24),
        stem_strides=1,
        kernel_size=4,
        flatten_side=14,
        tanh=True,
    ),
}
