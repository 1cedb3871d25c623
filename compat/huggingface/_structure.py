"""Find the parts of a model by how transformers builds all of them, not by its family."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from compat.huggingface import _transformers

# The names of towers and their projectors. Gemma 3n looks text up in `embed_vision` too.
_NOT_FOR_TEXT = re.compile("(?<!embed_)(vision|visual|image|audio|multi_modal)")


@dataclass(frozen=True)
class Structure:
    # Inside any wrapper, such as PEFT's.
    model: Any
    # The module that makes the masks and calls the blocks.
    decoder: Any
    # The models between the two. One for text and images makes its decoder's masks.
    callers: list[Any]
    blocks: list[Any]
    # Those beside the blocks, such as the last.
    norms: list[nn.Module]

    @property
    def levels(self) -> list[Any]:
        """The models that a step passes through, from the outermost."""
        return list(dict.fromkeys([self.model, *self.callers, self.decoder]))

    @property
    def configs(self) -> list[Any]:
        """Those whose masks are the decoder's."""
        configs = [level.config for level in self.levels]
        return configs + [config.get_text_config() for config in configs]

    @property
    def is_in_torchs_checkpoints(self) -> bool:
        wrapped = {each._modules.get("_checkpoint_wrapped_module") for each in self.decoder.modules()}
        return not wrapped.isdisjoint(self.blocks)

    def parts(self) -> list[nn.Module]:
        """The modules that we try to plan, each as a whole. PEFT may replace the head."""
        head = self.model.get_output_embeddings()
        return self.blocks if head is None else [*self.blocks, head]

    @property
    def width_around_the_decoder(self) -> int:
        """The entries of each token that other linear layers save, such as one before BERT's head."""
        inside = {each for part in (self.decoder, *self.parts()) for each in part.modules()}
        others = (each for name, each in self.model.named_modules() if not _NOT_FOR_TEXT.search(name))
        return sum(each.in_features for each in others if isinstance(each, nn.Linear) and each not in inside)

    def gradients(self, bytes_of: Callable[[nn.Parameter], int]) -> tuple[list[int], int, int]:
        """Their bytes in each block, in the head, and in all else at the end of a backward through text."""
        head = self.model.get_output_embeddings()
        # A weight that blocks share has its gradient from the last of them on.
        owners = {weight: place for place, block in enumerate(self.blocks) for weight in block.parameters()}
        of_blocks = [0] * len(self.blocks)
        for weight, place in owners.items():
            of_blocks[place] += bytes_of(weight)
        of_head = 0 if head is None else sum(map(bytes_of, head.parameters()))
        named = list(self.model.named_parameters(remove_duplicate=False))
        first_names = {each: name for name, each in reversed(named)}
        used = (each for each, name in first_names.items() if not _NOT_FOR_TEXT.search(name))
        others = max(sum(map(bytes_of, used)) - sum(of_blocks) - of_head, 0)
        weight = getattr(head, "weight", None)
        uses = sum(each is weight for _, each in named)
        # Beside a tied head's own gradient there are the embedding's and their sum.
        return of_blocks, of_head, others + (2 * of_head if uses > 1 else 0)


def gradient_bytes(weight: Tensor) -> int:
    """On this rank."""
    shard = getattr(weight, "_local_tensor", weight)
    return shard.numel() * shard.element_size() if weight.requires_grad else 0


def _blocks(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        is_named = isinstance(module, nn.ModuleList) and type(child).__name__ in names
        yield from ([child] if _transformers.is_block(child) or is_named else _blocks(child, names))


def lists_in(decoder: nn.Module) -> list[list[nn.Module]]:
    """The blocks lie in these."""
    return [list(each) for each in decoder.modules() if isinstance(each, nn.ModuleList)]


def find(wrapped: Any) -> Structure:
    modules = wrapped.modules() if isinstance(wrapped, nn.Module) else ()
    models: list[Any] = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(
            f"expected a transformers model, or a module around one, not {type(wrapped).__name__}"
        )
    model = models[0]
    language_model = model.get_decoder()
    if not isinstance(language_model, PreTrainedModel):  # as BERT's head, which is named `decoder`
        language_model = model
    blocks = list(_blocks(language_model, _transformers.block_names(language_model)))
    # A tower for images or sound can lie within the language model, and has a config of its own.
    own = type(language_model.config), type(language_model.config.get_text_config())
    towers = (each for each in language_model.modules() if each in models and type(each.config) not in own)
    in_towers = {module for tower in towers for module in tower.modules()}
    blocks = [block for block in blocks if block not in in_towers] or blocks
    if not blocks:
        depth = getattr(language_model.config, "num_hidden_layers", None)
        lists = (each for each in language_model.modules() if isinstance(each, nn.ModuleList))
        blocks = next((list(each) for each in lists if len(each) == depth), [])
    owners = [each for each in models if set(blocks) <= set(each.modules())]
    decoder = owners[-1] if blocks else model
    norms = [child for child in decoder.children() if type(child).__name__.endswith("Norm")]
    return Structure(model, decoder, owners[1:-1] if blocks else [], blocks, norms)


def has_attention(decoder: Any) -> bool:
    return hasattr(decoder.config.get_text_config(), "num_attention_heads")
