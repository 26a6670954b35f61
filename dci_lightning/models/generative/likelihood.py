"""The likelihoods of given answers, and greedy generation, for a batch of prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dci_lightning.models.generative.backbone import Backbone
from dci_lightning.models.generative.runners import PackedRunner, Runner, SequenceRunner, Shifts

# A pack ends at the first new image beyond this many tokens. Its attention costs the square of its length.
PACK_TOKEN_COUNTS = {"cpu": 768, "cuda": 4096}


class Prompt(NamedTuple):
    """`images` index the batch's distinct images, and `answers` are the texts to score."""

    images: tuple[int, ...]
    text: str
    answers: tuple[str, ...]


class Likelihoods(NamedTuple):
    """One entry for each prompt.

    Attributes:
        scores: The log-likelihoods of its `answers`, with the end of the answer.
        hidden_states: The last layer's, at the prompt's last token.
        generated: The greedy answer and its log-likelihood, where one was requested.
    """

    scores: list[Tensor]
    hidden_states: list[Tensor]
    generated: list[tuple[str, Tensor] | None]


class _Pack(NamedTuple):
    runner: Runner
    # By row: the prompt's last node, and for each answer the nodes from that one to its last token.
    paths: dict[int, tuple[int, list[list[int]]]]


def compute_likelihoods(
    backbone: Backbone, images: Tensor, shifts: Shifts | None, prompts: Sequence[Prompt], generates: Sequence[bool]
) -> Likelihoods:
    """`generates` says for each prompt whether to generate an answer too."""
    chat, rows = backbone.chat, {}
    # An untrained model ends a short answer with a period.
    ending_ids = [chat.end_id] if backbone.is_training else sorted({*chat.stop_ids, chat.period_id})
    for runner, paths in _create_packs(backbone, images, shifts, prompts):
        nodes = sorted({node for end, answers in paths.values() for path in ([end], *answers) for node in path})
        logits, hidden_states = runner.compute_outputs(nodes)
        log_probabilities, indices = logits.float().log_softmax(1), {node: index for index, node in enumerate(nodes)}
        answer_paths = [path for _, answers in paths.values() for path in answers]
        scores = _score_paths(runner, answer_paths, log_probabilities, indices, ending_ids)
        scores_by_row = scores.split([len(answers) for _, answers in paths.values()])
        starts = {row: end for row, (end, _) in paths.items() if generates[row]}
        generated = _generate(runner, starts, dict(zip(nodes, log_probabilities, strict=True))) if starts else {}
        for (row, (end, _)), row_scores in zip(paths.items(), scores_by_row, strict=True):
            rows[row] = row_scores, hidden_states[indices[end]], generated.get(row)
    return Likelihoods(*map(list, zip(*(rows[row] for row in range(len(prompts))), strict=True)))


def _create_packs(
    backbone: Backbone, images: Tensor, shifts: Shifts | None, prompts: Sequence[Prompt]
) -> Iterator[_Pack]:
    runner_class = PackedRunner if backbone.can_pack else SequenceRunner
    limit = PACK_TOKEN_COUNTS.get(images.device.type, PACK_TOKEN_COUNTS["cpu"])
    pack, previous_images = _Pack(runner_class(backbone, images, shifts), {}), None
    for row, prompt in sorted(enumerate(prompts), key=lambda entry: entry[1].images):
        is_shared = backbone.can_pack and prompt.images == previous_images
        # Without packing, each sequence has its own copy of the images.
        copy_count = 0 if backbone.can_pack else len(pack.paths) * len(prompt.images) * backbone.token_count
        if len(pack.runner.tree) + copy_count > (4 * limit if is_shared else limit):
            yield pack
            pack = _Pack(runner_class(backbone, images, shifts), {})
        end, previous_images = pack.runner.add_prompt(row, prompt.images, prompt.text), prompt.images
        pack.paths[row] = end, [pack.runner.tree.add_text(end, backbone.chat.encode_answer(a)) for a in prompt.answers]
    yield pack


def _score_paths(
    runner: Runner,
    paths: Sequence[list[int]],
    log_probabilities: Tensor,
    indices: dict[int, int],
    ending_ids: list[int],
) -> Tensor:
    """`indices` maps a node to its row of `log_probabilities`."""
    length, nodes = max(map(len, paths)), runner.tree.nodes
    # Padding has the token -1.
    steps = [
        [
            *((indices[nodes[node].parent], nodes[node].token) for node in path[1:]),
            *[(0, -1)] * (length - len(path) + 1),
        ]
        for path in paths
    ]
    rows, tokens = torch.tensor(steps, device=log_probabilities.device).unbind(2)
    endings = log_probabilities[:, ending_ids].logsumexp(1)[[indices[path[-1]] for path in paths]]
    return log_probabilities[rows, tokens].where(tokens >= 0, 0).sum(1) + endings


def _generate(runner: Runner, starts: dict[int, int], known: dict[int, Tensor]) -> dict[int, tuple[str, Tensor]]:
    """`starts` has each row's last prompt node, and `known` the log-probabilities at the nodes already computed."""
    chat, active = runner.backbone.chat, dict(starts)
    tokens, scores = {row: list[int]() for row in starts}, dict.fromkeys(starts, 0.0)
    for step in range(runner.backbone.settings.max_answer_tokens):
        if missing := sorted(set(active.values()) - known.keys()):
            known |= zip(missing, runner.compute_outputs(missing)[0].float().log_softmax(1), strict=True)
        candidates = torch.stack([known[node] for node in active.values()])
        # An empty answer means abstention.
        candidates[:, [chat.image_token_id, *(chat.stop_ids if step == 0 else ())]] = -torch.inf
        values, best_tokens = candidates.max(1)
        for row, value, token in zip(list(active), values.tolist(), best_tokens.tolist(), strict=True):
            scores[row] += value
            if token in chat.stop_ids:
                del active[row]
            else:
                tokens[row].append(token)
                active[row] = runner.tree.add_text(active[row], [token])[-1]
        if not active:
            break
    device = runner.backbone.device
    return {row: (chat.decode_answer(tokens[row]), torch.tensor(scores[row], device=device)) for row in starts}
