"""Small randomly initialized encoders, saved in their published layouts."""

import json
import pickle
import string
from collections import OrderedDict
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers
from open_clip.modified_resnet import ModifiedResNet

QUESTIONS = ["Is the liver large?", "where is the mass in the left lung ?", "plane"]
TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
RESNET = {"layers": [1, 1, 1, 1], "output_dim": 64, "heads": 32, "image_size": 64, "width": 8}
BERT = {"model_type": "bert", **TRANSFORMER, "vocab_size": 128}
COMPONENT_FILES = ("image_encoder(resnet50).pth", "text_encoder.pth", "text_projection_layer.pth")


def perturb_weights(model):
    """Default initialization hides faults: LayerNorm is the identity, and many biases and tables are zero."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def create_resnet(config=RESNET):
    """With random batch-norm values: the default ones would zero every residual branch."""
    model = ModifiedResNet(**config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.3, 0.9)
    return model


def write_wordpiece_files(directory):
    """BiomedBERT's layout: vocab.txt and two configuration files, with no tokenizer.json."""
    characters = string.ascii_lowercase + string.digits + "?"
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "is", "the", "liver", *characters]
    vocabulary += [f"##{character}" for character in characters]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    (directory / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    (directory / "config.json").write_text(json.dumps({"architectures": ["BertForMaskedLM"], "model_type": "bert"}))
    return directory


def write_text_model(directory, model_type, auto_class=transformers.AutoModel, **options):
    transformers.AutoTokenizer.from_pretrained(write_wordpiece_files(directory)).save_pretrained(directory)
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": 128, **options})
    perturb_weights(auto_class.from_config(config)).save_pretrained(directory)
    return directory


def write_vision_model(directory, model_type, auto_class=transformers.AutoModel, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    perturb_weights(auto_class.from_config(config)).save_pretrained(directory)
    processor = transformers.ViTImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4], do_resize=False)
    processor.save_pretrained(directory)
    return directory


class NumPy1Pickler(pickle._Pickler):
    """Writes NumPy's scalar constructor under the module name that it had before NumPy 2."""

    def save(self, value, **options):
        if value is not np.float64().__reduce__()[0]:
            return super().save(value, **options)
        return self.write(pickle.GLOBAL + b"numpy.core.multiarray\nscalar\n")


def save_as_on_gpu(contents, path):
    """`torch.save` with NumPy 1, of tensors on the first GPU."""
    with patch.object(torch.serialization, "location_tag", return_value="cuda:0"):
        torch.save(contents, path, pickle_module=SimpleNamespace(__name__="pickle", Pickler=NumPy1Pickler))


def create_optimizer_state():
    """AdamW's state after a step of the authors' cosine schedule. Its parameters are small, as no loader reads them."""
    bias, weight = torch.zeros(2, requires_grad=True), torch.zeros(2, 2, requires_grad=True)
    optimizer = torch.optim.AdamW([{"params": [bias], "weight_decay": 0.0}, {"params": [weight]}])
    for group in optimizer.param_groups:
        group["lr"] = 1e-4 * (1 + np.cos(0.9 * np.pi)) / 2
    (bias + weight).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


class PmcClipWeights:
    """PMC-CLIP's three components, and the files that its authors publish them in."""

    def __init__(self, resnet_config=RESNET, bert_config=BERT):
        self.visual = create_resnet(resnet_config)
        self.text = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**bert_config)).eval()
        hidden_dim = self.text.config.hidden_size
        self.projection = torch.randn(hidden_dim, hidden_dim) / hidden_dim**0.5
        # Older versions of transformers saved this buffer.
        self.text_state = {**self.text.state_dict(), "embeddings.position_ids": torch.arange(512)[None]}

    def write_checkpoint(self, path, edit_state=lambda state: state):
        unused_keys = ["positional_embedding", "mlm_projection", "logit_scale", "img_special_token"]
        unused_keys += ["ln_final.weight", "ln_final.bias", "fusion_module.resblocks.0.ln_1.bias"]
        state = {
            **{f"visual.{key}": value for key, value in self.visual.state_dict().items()},
            **{f"text_encoder.{key}": value for key, value in self.text_state.items()},
            **dict.fromkeys(unused_keys, torch.zeros(1)),
            "text_projection": self.projection,
        }
        state = {f"module.{key}": value for key, value in edit_state(state).items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        training_state = {"optimizer": create_optimizer_state(), "scaler": torch.amp.GradScaler("cpu").state_dict()}
        save_as_on_gpu({"epoch": 100, "name": "run", "state_dict": OrderedDict(state), **training_state}, path)
        return path

    def write_components(self, directory, projection_type=torch.nn.Parameter):
        directory.mkdir(exist_ok=True)
        components = (self.visual.state_dict(), self.text_state, projection_type(self.projection))
        for name, component in zip(COMPONENT_FILES, components, strict=True):
            save_as_on_gpu(component, directory / name)
        return directory


def write_dual_encoder(directory, model_type, pad_token="<pad>"):
    """CLIP's or SigLIP's layout: both encoders in one file, and a case-sensitive tokenizer.json."""
    tokens = ["<pad>", "<unk>", "<bos>", "<eos>", *string.ascii_letters, " ", "?"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad_token, eos_token="<eos>")
    special_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text_config = {**TRANSFORMER, **special_ids, "vocab_size": 64, "max_position_embeddings": 48}
    vision_config = {**TRANSFORMER, "image_size": 64, "patch_size": 16}
    write_vision_model(directory, model_type, text_config=text_config, vision_config=vision_config)
    tokenizer.save_pretrained(directory)
    return directory
