"""The model's settings. Every ablation variant is a choice among these."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from dci_lightning.utils.errors import require

Source = Literal["data", "random", "none"]
ESTIMATOR_NAMES = ("auto", "none", "stratified", "ipw", "group_dro", "last_layer", "logit_adjustment")
# Null leaves these to the estimator, or to the checkpoint of a resumed run.
DERIVED_SETTINGS = ("network.erasure", "network.probe", "network.offset_share")
# The settings of `network`, `loss` and `optimizer` that a generative model does not read.
FUSION_SETTINGS = (
    *("depth", "heads", "dropout", "feature_dropout", "decoder", "lexical"),
    *("intervention", "intervention_strength", "contexts"),
    *("momentum", "label_smoothing", "localization", "encoder_lr"),
)


def _validate_range(settings: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        limit = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        require(value is None or low <= value <= high, f"{name} must be {limit}, not {value}.")


@dataclass(frozen=True)
class EncoderSettings:
    """The vision and text encoders.

    Args:
        vision: pmc-clip, tiny, open_clip:MODEL[/TAG], timm:MODEL, or a transformers model's name or directory.
        text: pmc-clip, tiny, open_clip:MODEL[/TAG], or a transformers model's name or directory.
        pretrained: False gives the same architecture with random weights.
        pmc_clip_weights: A local copy of PMC-CLIP's checkpoint.pt, or the directory of the three .pth files of
            axiong/pmc_oa, or one of those files. Null downloads checkpoint.pt.
        pmc_clip_tokenizer: The name or directory of PMC-CLIP's tokenizer.
        freeze_vision: Freeze the vision encoder, and cache its features.
        freeze_text: Freeze the text encoder, and cache its features.
        image_size: Side of the square input of a timm or transformers encoder. The others have a fixed size.
        grid: Average-pool the patches to at most grid × grid. Null keeps them all.
        second_vision: Another vision encoder, whose features are concatenated with the first one's on the coarser of
            their grids. The freezing settings and grid apply to both.
        second_image_size: The image_size of second_vision. Null means the same as image_size.
        trainable_vision_layers: Train only this many last layers of the vision encoder, and cache the output of the
            layers below them. It overrides freeze_vision.
        trainable_text_layers: The same for the text encoder. It overrides freeze_text.
        views: Above 1, training images are augmented. A frozen or partly frozen vision encoder caches this many views
            of each image, including the original. A fully trainable one gets a new view in each batch.
    """

    vision: str = "pmc-clip"
    text: str = "pmc-clip"
    pretrained: bool = True
    pmc_clip_weights: str | None = None
    pmc_clip_tokenizer: str = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext"
    freeze_vision: bool = False
    freeze_text: bool = False
    image_size: int = 224
    grid: int | None = None
    second_vision: str | None = None
    second_image_size: int | None = None
    trainable_vision_layers: int | None = None
    trainable_text_layers: int | None = None
    views: int = 1

    def __post_init__(self) -> None:
        _validate_range(self, 32, 2048, "image_size", "second_image_size")
        _validate_range(self, 1, 128, "grid", "trainable_vision_layers", "trainable_text_layers", "views")
        require(
            self.second_vision is None or not self.vision.startswith("custom:"),
            f"second_vision ({self.second_vision}) cannot be combined with a vision_encoder instance.",
        )


@dataclass(frozen=True)
class GenerativeSettings:
    """A vision-language model with a LoRA adapter, in place of the encoders, the fusion layers and the decoder.

    Args:
        model: The Hub name or directory of a transformers image-text-to-text model. Null gives the paper's model.
        revision: A Hub branch, tag or commit. A checkpoint stores the commit that it resolves to.
        frozen_dtype: The type of the frozen weights.
        image_size: Side of the square image that the model's processor gets.
        prompt: The text that follows the images. {question} is replaced by the question.
        rank: LoRA's rank, on every projection of the adapted layers.
        alpha: LoRA's update is scaled by alpha / rank.
        layers: Adapt only this many last layers of the language model. Null adapts all.
        max_answer_tokens: Generation stops after this many tokens.
        checkpoint_activations: Recompute activations in the backward pass, which saves memory and costs time.
        zero_shot: Use the model as it is, with no training and no causal part.
    """

    model: str | None = None
    revision: str | None = None
    frozen_dtype: Literal["float32", "bfloat16"] = "float32"
    image_size: int = 512
    prompt: str = "{question}"
    rank: int = 16
    alpha: float = 32.0
    layers: int | None = None
    max_answer_tokens: int = 32
    checkpoint_activations: bool = False
    zero_shot: bool = False

    def __post_init__(self) -> None:
        _validate_range(self, 32, 2048, "image_size")
        _validate_range(self, 1, 1024, "rank", "alpha", "layers", "max_answer_tokens")
        require("{question}" in self.prompt, f"prompt ({self.prompt!r}) must contain {{question}}.")
        require(self.model or not self.zero_shot, "zero_shot requires --model.generative.model.")


@dataclass(frozen=True)
class NetworkSettings:
    """Everything between the encoders and the answer.

    Args:
        backdoor: Adjust the features over the dictionaries (Eq. 7-8).
        instrument: Answer from a learned instrument (Eq. 10-12).
        intervention: Subtract the answer prior from the logits after training: true does so with backdoor, and `always`
            also without. Not in the paper.
        intervention_strength: The prior's coefficient. Null fits that on validation data.
        contexts: Clusters of image backgrounds that the prior is conditioned on. With 0 it reads only the question.
        use_image: False gives the question-only model.
        visual_dictionary: Where D_v comes from.
        textual_dictionary: Where D_t comes from.
        prototypes: K_v, the size of D_v.
        concepts: K_t, the largest size of D_t.
        momentum: Mu of Eq. 9.
        width: d, the width of every layer.
        depth: Layers in the shared encoder.
        heads: Attention heads in the shared encoder.
        dropout: Dropout in the shared encoder and before the answer.
        feature_dropout: Dropout on the channels of the encoders' output.
        decoder: `classifier` has one output for each training answer. `text` scores an answer by its words, and so also
            scores the options that a question names and choices that training lacks.
        lexical: Add an embedding of the question's words and word pairs to the text encoder's pooled output.
        confounder_source: What C is computed from, and explains: X, as in Eq. 10, or the image's pooled features.
        estimator: How the loss adjusts for the confounders' strata: none, stratified, ipw, group_dro, last_layer,
            logit_adjustment or an Estimator's MODULE.CLASS. `auto` is `stratified` with backdoor, else `none`.
        estimator_strength: Scales the estimator's correction.
        offset_share: The share of the strata's effect that `stratified` adds to the logits. Null means a half where
            erasure has removed them from a frozen encoder's features, and otherwise all.
        erasure: Project the strata's differences out of the image features. Null does so with `stratified`.
        probe: Blend yes/no answers with a linear probe that adjusts for the strata. Null does so with `stratified`.
        discover_strata: With no declared column, adjust for the strata that are found in the images' appearance.
    """

    backdoor: bool = True
    instrument: bool = True
    intervention: bool | Literal["always"] = False
    intervention_strength: float | None = None
    contexts: int = 16
    use_image: bool = True
    visual_dictionary: Source = "data"
    textual_dictionary: Source = "data"
    prototypes: int = 64
    concepts: int = 64
    momentum: float = 0.99
    width: int = 512
    depth: int = 2
    heads: int = 8
    dropout: float = 0.1
    feature_dropout: float = 0.0
    decoder: Literal["classifier", "text"] = "classifier"
    lexical: bool = False
    confounder_source: Literal["fused", "image"] = "fused"
    estimator: str = "auto"
    estimator_strength: float = 1.0
    discover_strata: bool = False
    erasure: bool | None = None
    probe: bool | None = None
    offset_share: float | None = None

    @property
    def effective_estimator(self) -> str:
        return self.estimator if self.estimator != "auto" else "stratified" if self.backdoor else "none"

    @property
    def has_intervention(self) -> bool:
        is_requested = self.intervention == "always" or self.estimator == "logit_adjustment"
        return is_requested or (self.backdoor and bool(self.intervention))

    @property
    def has_erasure(self) -> bool:
        return self.effective_estimator == "stratified" if self.erasure is None else self.erasure

    @property
    def has_probe(self) -> bool:
        return self.use_image and (self.effective_estimator == "stratified" if self.probe is None else self.probe)

    def __post_init__(self) -> None:
        _validate_range(self, 1, 8192, "prototypes", "concepts", "width", "depth", "heads")
        _validate_range(self, 0, 1, "momentum", "dropout", "feature_dropout", "offset_share")
        _validate_range(self, 0, 1024, "intervention_strength", "contexts", "estimator_strength")
        require(
            self.estimator in ESTIMATOR_NAMES or "." in self.estimator,
            f"estimator ({self.estimator}) must be one of {', '.join(ESTIMATOR_NAMES)}, or MODULE.CLASS.",
        )
        require(self.width % self.heads == 0, f"width ({self.width}) must be divisible by heads ({self.heads}).")
        require(
            not self.backdoor or {self.visual_dictionary, self.textual_dictionary} != {"none"},
            "The backdoor adjustment needs a dictionary. To drop it, set --model.network.backdoor false.",
        )


@dataclass(frozen=True)
class LossSettings:
    """The weights of Eq. 14 and 16.

    Args:
        relevance: Lambda 1, on L_IX.
        independence: Lambda 2, on L_IC.
        exclusion: Lambda 3, on L_IA.
        consistency: Lambda 4, on L_BD.
        exclusion_form: Bound I(I;A|X), as the paper's text says, or I(I;A), as Eq. 12 prints.
        reconstruction: Weight on C explaining the part of X that I leaves out. The paper has no such term.
        label_smoothing: Of the answer's cross-entropy. The paper has none.
        localization: Weight on the readout attending to the boxes that a training question or its answer names.
        extra_terms: The weights of your own terms, by their LossTerm's MODULE.CLASS.
    """

    relevance: float = 0.1
    independence: float = 0.1
    exclusion: float = 0.05
    consistency: float = 0.5
    exclusion_form: Literal["conditional", "marginal"] = "conditional"
    reconstruction: float = 0.1
    label_smoothing: float = 0.0
    localization: float = 0.0
    extra_terms: dict[str, float] | None = None

    def __post_init__(self) -> None:
        _validate_range(
            self, 0, float("inf"), "relevance", "independence", "exclusion", "consistency", "reconstruction"
        )
        _validate_range(self, 0, float("inf"), "localization")
        _validate_range(self, 0, 1, "label_smoothing")


@dataclass(frozen=True)
class OptimizerSettings:
    """AdamW, with a linear warm-up and then a linear decay to zero.

    Args:
        lr: Peak learning rate.
        encoder_lr: Peak learning rate of the encoders. Null means the same as lr.
        weight_decay: AdamW's decoupled decay.
        warmup: Share of the steps spent warming up.
        previous_schedules: Set by fit when a resumed run changes its length, so that config.yaml reproduces the run:
            [end step, max_epochs, max_steps] of each earlier schedule.
    """

    lr: float = 1e-4
    encoder_lr: float | None = None
    weight_decay: float = 0.01
    warmup: float = 0.05
    previous_schedules: list[list[int]] | None = None

    def __post_init__(self) -> None:
        _validate_range(self, 0, float("inf"), "lr", "encoder_lr", "weight_decay")
        _validate_range(self, 0, 1, "warmup")


@dataclass(frozen=True)
class Settings:
    encoders: EncoderSettings = field(default_factory=EncoderSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    class_path: str | None = None
    init_args: dict[str, Any] | None = None
    generative: GenerativeSettings = field(default_factory=GenerativeSettings)

    def __post_init__(self) -> None:
        if model := self.generative.model:
            require(not self.class_path, f"Set either class_path ({self.class_path}) or generative.model ({model}).")
            require(
                self.network.estimator != "logit_adjustment",
                f"logit_adjustment needs a fixed list of answers, which a generative model ({model}) lacks.",
            )
        require(self.class_path or not self.init_args, f"init_args ({self.init_args}) requires class_path.")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(
            EncoderSettings(**values.get("encoders", {})),
            NetworkSettings(**values.get("network", {})),
            LossSettings(**values.get("loss", {})),
            OptimizerSettings(**values.get("optimizer", {})),
            values.get("class_path"),
            values.get("init_args"),
            GenerativeSettings(**values.get("generative", {})),
        )

    @property
    def class_names(self) -> list[str]:
        """The user's own model, estimator and loss terms."""
        estimator = self.network.estimator if "." in self.network.estimator else None
        return list(filter(None, [self.class_path, estimator, *(self.loss.extra_terms or ())]))

    def without_classes(self) -> Self:
        network = replace(self.network, estimator="auto") if "." in self.network.estimator else self.network
        loss = replace(self.loss, extra_terms=None)
        return replace(self, network=network, loss=loss, class_path=None, init_args=None)

    def describe_encoders(self) -> dict[str, Any]:
        if name := self.class_path or self.generative.model:
            return {"vision": name, "text": name, "pretrained": True}
        return {name: getattr(self.encoders, name) for name in ("vision", "text", "pretrained")}

    def to_flat_dict(self) -> dict[str, Any]:
        """Every setting by dotted name, such as `network.width`."""
        groups = asdict(self)
        own = {name: groups.pop(name) for name in ("class_path", "init_args")}
        return {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()} | own

    def with_previous_schedules(self, schedules: list[list[int]] | None) -> Self:
        return replace(self, optimizer=replace(self.optimizer, previous_schedules=schedules))

    def describe_changes(self, other: Self) -> str:
        """Name the settings in which `other` would continue this model's training differently."""
        ignored = (
            *("encoders.pmc_clip_weights", "encoders.pmc_clip_tokenizer"),
            *("optimizer.previous_schedules", "generative.checkpoint_activations"),
        )
        own, given = self.to_flat_dict(), other.to_flat_dict()
        effective = self.get_effective_settings() | {"generative.model": None}
        names = [k for k in effective if k not in DERIVED_SETTINGS or None not in (own[k], given[k])]
        return ", ".join(f"{k} ({own[k]}, not {given[k]})" for k in names if k not in ignored and own[k] != given[k])

    def get_effective_settings(self) -> dict[str, Any]:
        """The settings by dotted name, without those of disabled components."""
        network = self.network
        unused: list[str] = []
        if not network.instrument:
            unused += [
                "relevance",
                "independence",
                "exclusion",
                "exclusion_form",
                "reconstruction",
                "confounder_source",
            ]
        if not network.backdoor:
            unused += ["visual_dictionary", "textual_dictionary", "consistency"]
        if not network.backdoor and network.intervention != "always":
            unused += ["intervention"]
        if network.effective_estimator in ("none", "logit_adjustment"):
            unused += ["estimator_strength", *([] if network.has_erasure or network.has_probe else ["discover_strata"])]
        if network.effective_estimator != "stratified":
            unused += ["offset_share"]
        if not network.has_intervention:
            unused += ["intervention_strength", "contexts"]
        if not network.backdoor or network.visual_dictionary == "none":
            unused += ["prototypes", "momentum"]
        if not network.backdoor or network.textual_dictionary == "none":
            unused += ["concepts"]
        values = self.to_flat_dict() | {"network.erasure": network.has_erasure, "network.probe": network.has_probe}
        unused += FUSION_SETTINGS if self.generative.model else ()
        unused_groups: tuple[str, ...] = ("encoders.",) if self.generative.model else ("generative.",)
        unused_groups += ("network.", "loss.", "optimizer.") * self.generative.zero_shot
        return {
            k: v for k, v in values.items() if k.partition(".")[2] not in unused and not k.startswith(unused_groups)
        }
