"""Real architectures with random weights, made on the GPU from their configs. Nothing is downloaded.

Two variables change the suite as a pull request might:

    DOUBLE_BATCH=1                    doubles the batch of test_training.py::test_gpt2_on_long_sequences
    GROW_SHARED=fixture|class|cached  triples the layers of that shared model

The shared models only infer, a layer at a time, so their growth leaves each test's own memory as it was.
"""

import os

import torch
import transformers


def shared_layer_count(sharing, usual_count):
    """How many layers the model has that is shared in this way."""
    return usual_count * 3 if os.environ.get("GROW_SHARED") == sharing else usual_count


def gpt2(layer_count=4, device="cuda"):
    """GPT-2 at the width of its smallest release."""
    with torch.device(device):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layer_count, use_cache=False))


def bert(layer_count=4, device="cuda"):
    """BERT at its base width, with the head for masked words."""
    with torch.device(device):
        return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=layer_count))


def llama(layer_count=4, device="cuda"):
    """Llama at the width of TinyLlama, with grouped-query attention."""
    config = transformers.LlamaConfig(
        num_hidden_layers=layer_count,
        hidden_size=2048,
        intermediate_size=5632,
        num_key_value_heads=4,
        use_cache=False,
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def vit(layer_count=4, device="cuda"):
    """ViT at its base width, as a classifier."""
    config = transformers.ViTConfig(num_hidden_layers=layer_count, num_labels=1000)
    with torch.device(device):
        return transformers.ViTForImageClassification(config)


ARCHITECTURES = {"gpt2": gpt2, "bert": bert, "llama": llama, "vit": vit}


def make_batch(model, batch_size, token_count=256):
    """Random inputs and labels of the kind that the model takes, on its device."""
    if model.main_input_name == "pixel_values":
        images = torch.randn(batch_size, 3, 224, 224, device=model.device)
        classes = torch.randint(model.config.num_labels, (batch_size,), device=model.device)
        return {"pixel_values": images, "labels": classes}
    tokens = torch.randint(model.config.vocab_size, (batch_size, token_count), device=model.device)
    return {"input_ids": tokens, "labels": tokens}


@torch.no_grad()
def infer(model, batch_size, token_count=256):
    """The logits of one batch."""
    return model.eval()(**make_batch(model, batch_size, token_count)).logits


def train(model, batch_size, token_count=256, autocast=False):
    """Takes two steps of AdamW, since only the second begins with its state, and returns the optimizer."""
    optimizer = torch.optim.AdamW(model.train().parameters())
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(**make_batch(model, batch_size, token_count)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def has_stepped(optimizer):
    """Whether every parameter got a gradient and was updated."""
    return all(parameter in optimizer.state for parameter in optimizer.param_groups[0]["params"])
