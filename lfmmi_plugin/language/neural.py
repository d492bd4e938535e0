"""A Hugging Face causal language model, for rescoring n-best lists."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch

from ..utils.validation import LFMMIError, validate_int


class NeuralLM:
    """A causal LM that scores the sentences of an n-best list in batches. Needs `transformers`.

    Pass it as `rescore_lm`, as in `RescoringCallback("3gram.arpa", NeuralLM("distilgpt2"))`.

    >>> lm = NeuralLM("distilbert/distilgpt2")  # doctest: +SKIP
    >>> good, bad = lm.score_sentences([["THANK", "YOU"], ["YOU", "THANK"]])  # doctest: +SKIP

    Args:
        model: the name or the directory of a causal LM, or the loaded model, on any device.
        tokenizer: the model's tokenizer. By default, the one that was saved with the model.
        device: the device for a model that is given by name or directory.
        batch_tokens: the approximate maximum number of tokens per batch. Each token needs logits
            over the full vocabulary, so this bounds the memory.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, *, device: str = "cpu", batch_tokens: int = 1024
    ) -> None:
        import transformers

        if isinstance(model, str | PathLike):
            model = transformers.AutoModelForCausalLM.from_pretrained(model).to(device)
        if tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        if tokenizer.eos_token_id is None:
            raise LFMMIError("tokenizer.eos_token_id is None. Pass the tokenizer of a causal LM.")
        self.model, self.tokenizer = model.eval(), tokenizer
        self._batch_tokens = validate_int("batch_tokens", batch_tokens, minimum=1)

    def text(self, words: Sequence[str]) -> str:
        """Return the model's input text for `words`. Override this, for example to add punctuation.

        Text that is all upper or all lower case is converted to sentence case, like the model's
        training text.
        """
        text = " ".join(words)
        return text.capitalize() if text.isupper() or text.islower() else text

    def score_sentences(self, sentences: Sequence[Sequence[str]]) -> list[float]:
        """Return the natural log probability of each of `sentences`, including the end token."""
        if not sentences:
            return []
        bos_id, eos_id = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        encoded = self.tokenizer(list(map(self.text, sentences)), add_special_tokens=False)
        sequences = [
            [eos_id if bos_id is None else bos_id, *ids, eos_id] for ids in encoded["input_ids"]
        ]

        # A sentence longer than the model's context is scored in windows that overlap by half.
        context_length = getattr(self.model.config, "max_position_embeddings", None) or 2**31
        windows = []  # (sentence index, number of targets already scored, token ids)
        for i, sequence in enumerate(sequences):
            windows.append((i, 0, sequence[: context_length + 1]))
            for num_scored in range(
                context_length, len(sequence) - 1, context_length - context_length // 2
            ):
                window_start = num_scored - context_length // 2
                windows.append(
                    (
                        i,
                        context_length // 2,
                        sequence[window_start : window_start + context_length + 1],
                    )
                )

        totals = [0.0] * len(sequences)
        batch_size = max(self._batch_tokens // max(len(ids) for *_, ids in windows), 1)
        for batch in (windows[i : i + batch_size] for i in range(0, len(windows), batch_size)):
            scores = self._compute_token_scores([ids for *_, ids in batch])
            for (i, num_skipped, ids), token_scores in zip(batch, scores, strict=True):
                totals[i] += float(token_scores[num_skipped : len(ids) - 1].sum())
        return totals

    @torch.no_grad()
    def _compute_token_scores(self, sequences: list[list[int]]) -> torch.Tensor:
        """Return the score of each token but the first. A causal model ignores right padding."""
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
        inputs, targets = ids[:, :-1].to(self.model.device), ids[:, 1:].to(self.model.device)
        with torch.autocast(inputs.device.type, enabled=False):
            output = self.model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
        logits = output.logits.float()
        target_logits = logits.gather(2, targets[:, :, None])[:, :, 0]
        return (target_logits - logits.logsumexp(dim=2)).cpu().double()
