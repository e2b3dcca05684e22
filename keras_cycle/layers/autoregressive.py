"""An autoregressive map between latents and targets, with an exact likelihood."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_cycle import backend
from keras_cycle.backend import Tensor, serializable
from keras_cycle.layers.block_model import BlockModel, Blocks
from keras_cycle.layers.interlacing import compute_period, create_interlacing
from keras_cycle.layers.latent_map import Context, LatentMap
from keras_cycle.layers.logistic_mixture import Interval, LogisticMixture


@serializable
class AutoregressiveMap(LatentMap):
    """Draws each value from a mixture of logistics, given the measurement and the values so far.

    Positions are drawn in interlaced groups, and the values at one position in turn. Each position
    reads only those neighbours that are in earlier groups. One pass over the grid therefore gives
    the whole likelihood, and a draw also computes each position once.

    Its `networks` are those of `keras_cycle.networks.create_autoregressive_networks`. It is called
    on `[context, values, condition]`, whose condition holds any known block means. Before that,
    `encode` takes a latent as noise, which selects a point inside each atom or step.

    Args:
        block_model: A `BlockModel`, or its config.
        group_count: The number of groups, a power of two.

    References: Salimans et al., "PixelCNN++", 2017; Reed et al., "Parallel multiscale
    autoregressive density estimation", 2017.
    """

    MODES = (*LatentMap.MODES, "log_density")

    def __init__(self, *args: Any, block_model: Any, group_count: int = 16, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.block_model = BlockModel.deserialize(block_model)
        self.group_count = group_count

    def get_latent_shape(self, code_shape: tuple) -> tuple:
        return super().get_latent_shape((*code_shape[:-1], self.block_model.drawn_count))

    def get_period(self, spatial_rank: int) -> int:
        return compute_period(spatial_rank, self.group_count)

    def log_density(self, context: Context, target: Tensor, condition: Tensor = None) -> Tensor:
        """Returns one term for each value: its log density, or log probability if discrete."""
        blocks, mixtures, cells, truncation = self._predict_conditionals(context, condition, target)
        drawn = Interval(*map(self._select_drawn, cells))
        log_densities = self._pad_slots(mixtures.compute_log_probability(drawn, truncation))
        log_densities += self.block_model.compute_unit_correction(blocks, cells)
        return ops.reshape(log_densities, ops.shape(target))

    def encode(
        self,
        context: Context,
        target: Tensor,
        noise: Tensor = None,
        condition: Tensor = None,
        **options: Any,
    ) -> Tensor:
        _, mixtures, cells, truncation = self._predict_conditionals(context, condition, target)
        noise = self._scatter_latent(noise)
        drawn = Interval(*map(self._select_drawn, cells))
        latents = mixtures.to_latent(drawn, _to_rows(noise), truncation)
        return self._gather_latent(ops.reshape(latents, ops.shape(noise)))

    def generate(
        self, context: Context, latent: Tensor, condition: Tensor = None, **options: Any
    ) -> Tensor:
        blocks = self._create_blocks(context, condition)
        # The loops consist of many small operations, which run several times faster when fused.
        inputs = context.features, self._scatter_latent(latent), *blocks
        return backend.trace_once(self._draw_grid, jit=True)(*inputs)

    def _create_blocks(self, context: Context, condition: Tensor) -> Blocks:
        context, model = context.detach_moments(), self.block_model
        level = ops.zeros_like(context.mean)
        if model.has_known_means:
            means = condition[..., : model.channel_count]
            level = ops.concatenate([means] * (model.slot_count // model.channel_count), axis=-1)
        free = self.apply_mask(ops.ones_like(level), context.free)
        return Blocks(level + context.mean, context.scale, free, level)

    def _predict_conditionals(
        self, context: Context, condition: Tensor, target: Tensor
    ) -> tuple[Blocks, LogisticMixture, Interval, Interval | None]:
        """Returns the blocks, the mixtures, the target's cells and the truncation, by position."""
        model, support = self.block_model, self.block_model.slot_support
        blocks = Blocks(*map(_to_rows, self._create_blocks(context, condition)))
        features = _to_rows(context.features)
        values = support.contract(blocks.level + _to_rows(target), ops)
        messages = neighbors = None
        if spatial_shape := tuple(target.shape[1:-1]):
            messages = self._compute_messages(features, blocks, values)
            messages = ops.reshape(messages, (-1, math.prod(spatial_shape), messages.shape[-1]))
            messages = ops.pad(messages, [(0, 0), (0, 1), (0, 0)])
            neighbors = create_interlacing(spatial_shape, self.group_count).neighbors
        hidden = self._compute_hidden(features, messages, neighbors)
        slots = model.describe_slots(blocks, values)
        head = self.networks[0]
        mixtures = model.predict_mixtures(head, hidden, blocks, values, slots, self._select_drawn)
        truncation = slots.limits.compute_truncation(support, self._select_drawn)
        return blocks, mixtures, slots.limits.compute_cells(values, support), truncation

    def _draw_grid(self, features: Tensor, latent: Tensor, *blocks: Tensor) -> Tensor:
        """Draws one group of positions after another."""
        if not (spatial_shape := tuple(features.shape[1:-1])):
            return self._draw_blocks(self._compute_hidden(features), latent, Blocks(*blocks))[1]
        groups, neighbors, ranks = create_interlacing(spatial_shape, self.group_count)
        (group_count, group_size), position_count = groups.shape, len(ranks)
        # The state is stored by group, so that each group writes one slice of it.
        positions = np.minimum(groups, position_count - 1)
        neighbors = np.append(ranks, groups.size).astype("int32")[neighbors[positions]]
        inputs = [
            ops.reshape(tensor, (-1, position_count, tensor.shape[-1]))
            for tensor in (features, latent, *blocks)
        ]

        def draw_group(index: Tensor, state: list[Tensor]) -> list[Tensor]:
            indices = ops.take(ops.convert_to_tensor(positions), index, axis=0)
            features, latent, *fields = (_to_rows(ops.take(t, indices, axis=1)) for t in inputs)
            own_neighbors = ops.take(ops.convert_to_tensor(neighbors), index, axis=0)
            hidden = self._compute_hidden(features, state[0], own_neighbors)
            values, codes = self._draw_blocks(hidden, latent, Blocks(*fields))
            updates = self._compute_messages(features, Blocks(*fields), values), codes
            return [
                ops.slice_update(
                    old,
                    [0, index * group_size, 0],
                    ops.reshape(new, (-1, group_size, new.shape[-1])),
                )
                for old, new in zip(state, updates, strict=True)
            ]

        widths = self.networks[2].output_shape[-1], self.channels
        state = [ops.zeros((ops.shape(features)[0], groups.size + 1, width)) for width in widths]
        _, codes = ops.fori_loop(0, group_count, draw_group, state)
        return ops.reshape(ops.take(codes, ranks, axis=1), (-1, *spatial_shape, self.channels))

    def _draw_blocks(self, hidden: Tensor, latent: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Draws one slot after another. Returns the values, and their codes."""
        model, head = self.block_model, self.networks[0]

        def draw_slot(index: Tensor, values: Tensor) -> Tensor:
            def select(tensor: Tensor) -> Tensor:
                return ops.expand_dims(ops.take(tensor, index, axis=1), 1)

            slots = model.describe_slots(blocks, values)
            mixture = model.predict_mixtures(head, select(hidden), blocks, values, slots, select)
            truncation = slots.limits.compute_truncation(model.slot_support, select)
            drawn = model.snap(mixture.to_value(select(latent), truncation), slots.limits)
            return ops.where(ops.arange(self.channels) == index, drawn, values)

        values = ops.fori_loop(0, model.drawn_count, draw_slot, ops.zeros_like(blocks.mean))
        limits = model.describe_slots(blocks, values).limits
        values = ops.clip(values, limits.lower, limits.upper)  # Sets the slots that a mean fixes.
        return values, model.to_codes(values, limits) - blocks.level

    def _compute_messages(self, features: Tensor, blocks: Blocks, values: Tensor) -> Tensor:
        """Returns what each drawn position tells its neighbours."""
        return self.networks[2]([features, self.block_model.embed_values(blocks, values)])

    def _compute_hidden(
        self, features: Tensor, messages: Tensor | None = None, neighbors: Any = None
    ) -> Tensor:
        """Returns each slot's context, `(rows, slots, width)`, from the `neighbors`' messages."""
        if messages is None:
            return self.networks[1]([features])
        received = ops.take(messages, ops.reshape(neighbors, (-1,)), axis=1)
        received = ops.reshape(received, (-1, neighbors.shape[-1] * messages.shape[-1]))
        return self.networks[1]([features, received])

    def _select_drawn(self, tensor: Tensor) -> Tensor:
        return tensor[:, : self.block_model.drawn_count]

    def _pad_slots(self, tensor: Tensor) -> Tensor:
        return ops.pad(tensor, [(0, 0), (0, self.channels - tensor.shape[-1])])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "block_model": self.block_model.get_config(),
            "group_count": self.group_count,
        }


def _to_rows(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, tensor.shape[-1]))
