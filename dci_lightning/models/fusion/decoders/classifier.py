"""A linear classifier over the training answers."""

from torch import Tensor, nn

from dci_lightning.models.fusion.lexicon import Lexicon


class AnswerClassifier(nn.Sequential):
    """Maps X′ (B, input_dim) to logits over the training answers (B, A)."""

    def __init__(self, input_dim: int, lexicon: Lexicon, dropout: float) -> None:
        super().__init__(nn.Dropout(dropout), nn.Linear(input_dim, len(lexicon.answers)))
        self.head_dim = len(lexicon.answers)

    def decode(self, purified: Tensor, inputs: object) -> tuple[Tensor, None]:
        return self(purified), None
