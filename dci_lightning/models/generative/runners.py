"""The two ways to run the language model over a tree of tokens: packed in one row, or one sequence to a row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from dci_lightning.models.generative.backbone import Backbone
from dci_lightning.models.generative.tree import NO_IMAGE, TokenTree


class Shifts(NamedTuple):
    """The backdoor adjustment's residuals, for each image's tokens (I, dim) and each prompt's last token (B, dim)."""

    images: Tensor
    questions: Tensor


class Runner:
    """Holds a tree of prompts, to which answers can be added. A subclass implements `compute_outputs`.

    Args:
        images: The stacked `tokens` of `Backbone.encode_images`.
    """

    def __init__(self, backbone: Backbone, images: Tensor, shifts: Shifts | None) -> None:
        self.backbone, self.images, self.shifts = backbone, images, shifts
        self.tree = TokenTree(backbone.chat.image_token_id, backbone.token_count)
        # By a prompt's last node, its row in `shifts.questions`.
        self.prompt_rows: dict[int, int] = {}
        self._heads: dict[tuple[int, ...], tuple[int, tuple[int, ...]]] = {}

    def add_prompt(self, row: int, images: tuple[int, ...], text: str) -> int:
        """Return the node at which the answer's first token is predicted."""
        chat = self.backbone.chat
        if images not in self._heads:
            positions = self.backbone.compute_positions(len(images)).tolist()
            head = self.tree.add_head(chat.get_template(len(images)).head, positions, images)
            self._heads[images] = head, tuple(positions[-1])
        head, position = self._heads[images]
        node = self.tree.add_text(head, chat.encode_question(text, len(images)), position)[-1]
        self.prompt_rows.setdefault(node, row)
        return node

    def compute_outputs(self, nodes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the logits (n, V) and the last hidden states (n, dim) of nodes that were added since the last call."""
        raise NotImplementedError

    def _run(self, rows: Sequence[Sequence[int]], columns: Sequence[int], **inputs: Any) -> tuple[Tensor, Tensor]:
        """`rows` hold nodes, and are padded on the right."""
        tree, length = self.tree, max(map(len, rows))
        ids = [
            [*(tree.nodes[i].token for i in row), *[self.backbone.chat.end_id] * (length - len(row))] for row in rows
        ]
        if self.shifts is not None:
            # The last row of the table is zero.
            table = F.pad(torch.cat(self.shifts), (0, 0, 0, 1))
            indices = [[*map(self._get_shift_index, row), *[-1] * (length - len(row))] for row in rows]
            inputs["residual_shift"] = F.embedding(self._to_tensor(indices) % len(table), table)
        images = self.images[[image for row in rows for image in tree.list_images(row)]]
        return self.backbone.run(images, self._to_tensor(columns), input_ids=self._to_tensor(ids), **inputs)

    def _get_shift_index(self, node: int) -> int:
        if (image := self.tree.nodes[node].image) != NO_IMAGE:
            return image
        return len(self.images) + self.prompt_rows[node] if node in self.prompt_rows else -1

    def _to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.backbone.device)


class PackedRunner(Runner):
    """One row with no padding, under the tree's mask. In evaluation, later calls reuse the keys and values."""

    def __init__(self, backbone: Backbone, images: Tensor, shifts: Shifts | None) -> None:
        super().__init__(backbone, images, shifts)
        # With no configuration, the cache does not drop the keys outside a sliding window.
        self.cache, self.computed_count = None if backbone.is_training else DynamicCache(), 0

    def compute_outputs(self, nodes: Sequence[int]) -> tuple[Tensor, Tensor]:
        start, self.computed_count = self.computed_count, len(self.tree)
        positions = self._to_tensor([node.position for node in self.tree.nodes[start:]]).T[:, None]
        logits, hidden_states = self._run(
            [range(start, len(self.tree))],
            [node - start for node in nodes],
            attention_mask=self._create_masks(start),
            position_ids=positions if len(positions) > 1 else positions[0],
            cache=self.cache,
        )
        return logits[0], hidden_states[0]

    def _create_masks(self, start: int) -> Tensor | dict[str, Tensor]:
        mask, config = self.tree.create_mask(start, self.backbone.has_bidirectional_images), self.backbone.text_config
        if "sliding_attention" not in getattr(config, "layer_types", ()):
            return self._to_tensor(mask)[None, None]
        depths = np.array([node.depth for node in self.tree.nodes])
        is_in_window = depths > depths[start:, None] - config.sliding_window
        masks = {"full_attention": mask, "sliding_attention": mask & is_in_window}
        return {name: self._to_tensor(value)[None, None] for name, value in masks.items()}


class SequenceRunner(Runner):
    """One row for each sequence, with the model's own masks and positions. Each call starts from the first token."""

    def compute_outputs(self, nodes: Sequence[int]) -> tuple[Tensor, Tensor]:
        tree, rows, row_indices = self.tree, list[list[int]](), dict[int, int]()
        # Descendants come first, so that their rows also serve their ancestors.
        for node in sorted(nodes, reverse=True):
            if node not in row_indices:
                rows.append(tree.get_path(node))
                row_indices |= dict.fromkeys(rows[-1], len(rows) - 1)
        columns = sorted({tree.nodes[node].depth for node in nodes})
        logits, hidden_states = self._run(rows, columns, **self._collect_processor_inputs(rows))
        indices = [row_indices[node] for node in nodes], [columns.index(tree.nodes[node].depth) for node in nodes]
        return logits[indices], hidden_states[indices]

    def _collect_processor_inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        length, parts = max(map(len, rows)), dict[str, list[Tensor]]()
        for row in rows:
            inputs = dict(self.backbone.chat.get_template(len(self.tree.list_images(row))).inputs)
            ids = inputs.pop("input_ids")
            for name, value in inputs.items():
                # A token type is 0 for the text that follows the images.
                is_by_token = value.shape == ids.shape
                parts.setdefault(name, []).append(F.pad(value, (0, length - ids.shape[1])) if is_by_token else value)
        mask = torch.arange(length) < torch.tensor([*map(len, rows)])[:, None]
        values = {name: torch.cat(tensors) for name, tensors in parts.items()} | {"attention_mask": mask.long()}
        return {name: self._to_tensor(value) for name, value in values.items()}
