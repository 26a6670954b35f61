"""A prefix tree of tokens. An image, a question's first words or a prompt that sequences share is stored once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

ROOT = NO_IMAGE = -1


class Node(NamedTuple):
    """One token.

    Attributes:
        depth: Its index in its own sequence.
        position: Its rotary position on each axis.
        image: For an image token, the index of its image.
        block: For an image token, the first node of its image.
    """

    token: int
    parent: int
    depth: int
    position: tuple[int, ...]
    image: int = NO_IMAGE
    block: int = NO_IMAGE


class TokenTree:
    """A parent precedes its children, and an image's nodes are consecutive."""

    def __init__(self, image_token_id: int, tokens_per_image: int) -> None:
        self.image_token_id, self.tokens_per_image = image_token_id, tokens_per_image
        self.nodes: list[Node] = []
        self._children: dict[tuple[int, int, int], int] = {}

    def __len__(self) -> int:
        return len(self.nodes)

    def add_head(self, tokens: Sequence[int], positions: Iterable[Sequence[int]], images: Sequence[int]) -> int:
        """Add a sequence that starts at the root and holds `images`. Return its last node."""
        index, image_token_count = ROOT, 0
        for token, position in zip(tokens, positions, strict=False):
            image = block = NO_IMAGE
            if token == self.image_token_id:
                image_number, offset = divmod(image_token_count, self.tokens_per_image)
                image, block = images[image_number], self.nodes[index].block if offset else len(self)
                image_token_count += 1
            index = self._add_node(index, token, tuple(position), image, block)
        return index

    def add_text(self, parent: int, tokens: Iterable[int], position: tuple[int, ...] | None = None) -> list[int]:
        """Return `parent`, and the node of each token. `position` is the first one's, if not its parent's plus 1."""
        path = [parent]
        for token in tokens:
            position = position or tuple(value + 1 for value in self.nodes[path[-1]].position)
            path.append(self._add_node(path[-1], token, position, NO_IMAGE, NO_IMAGE))
            position = None
        return path

    def _add_node(self, parent: int, token: int, position: tuple[int, ...], image: int, block: int) -> int:
        if (index := self._children.setdefault((parent, token, image), len(self))) == len(self):
            depth = 0 if parent == ROOT else self.nodes[parent].depth + 1
            self.nodes.append(Node(token, parent, depth, position, image, block))
        return index

    def get_path(self, index: int) -> list[int]:
        """Return the nodes from the root to `index`."""
        path = [index]
        while (parent := self.nodes[path[-1]].parent) != ROOT:
            path.append(parent)
        return path[::-1]

    def list_images(self, indices: Iterable[int]) -> list[int]:
        """Return the images that start at these nodes, in order."""
        return [self.nodes[index].image for index in indices if self.nodes[index].block == index]

    def create_mask(self, start: int, has_bidirectional_images: bool) -> np.ndarray:
        """True (len - start, len) where a node from `start` on attends: at itself and its ancestors."""
        mask = np.zeros((len(self) - start, len(self)), bool)
        for index, node in enumerate(self.nodes[start:], start):
            if node.parent >= start:
                mask[index - start] = mask[node.parent - start]
            elif node.parent != ROOT:
                mask[index - start, self.get_path(node.parent)] = True
            mask[index - start, index] = True
        if has_bidirectional_images:
            blocks = np.array([node.block for node in self.nodes])
            mask |= (blocks[start:, None] == blocks) & (blocks != NO_IMAGE)
        return mask
