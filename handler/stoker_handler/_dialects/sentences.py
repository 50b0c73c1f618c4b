"""sentence-transformers' models, for the Hugging Face toolkits' tasks and OpenAI's embeddings."""

from typing import Any

import msgspec

from stoker_handler._errors import BadInput, TooLong
from stoker_handler._layout import trusts_remote_code

EMBEDDINGS, SIMILARITY, RANKING = "sentence-embeddings", "sentence-similarity", "sentence-ranking"
SENTENCE_TASKS = (EMBEDDINGS, SIMILARITY, RANKING)
# Beyond this, a text is not worth the seconds that it would take to count its tokens.
MOST_CHARS_PER_TOKEN = 100
_QUIET = {"show_progress_bar": False}


class _Sentences(msgspec.Struct, forbid_unknown_fields=True):
    sentences: str | list[str]


class _Comparison(_Sentences):
    source_sentence: str


class _Pairs(msgspec.Struct, forbid_unknown_fields=True):
    sentences: list[str | tuple[str, str]]


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    texts: list[str]
    return_documents: bool = False


class SentencePipeline:
    """Called as a transformers pipeline is. Like the toolkits, it cuts a text that is too long."""

    def __init__(self, task: str, model_dir: str, device: Any) -> None:
        import sentence_transformers as library

        kind: Any = library.CrossEncoder if task == RANKING else library.SentenceTransformer
        self.model = kind(model_dir, device=str(device), trust_remote_code=trusts_remote_code())
        self.task = task

    def __call__(self, inputs: Any, /, **parameters: Any) -> Any:
        if parameters:
            raise BadInput(f"{self.task} takes no `parameters`.")
        fields = inputs if isinstance(inputs, dict) else {"sentences": inputs}
        if self.task == EMBEDDINGS:
            return {"embeddings": self.embed(self._read(fields, _Sentences).sentences).tolist()}
        if self.task == SIMILARITY:
            from sentence_transformers.util import cos_sim

            asked = self._read(fields, _Comparison)
            rows = self.embed(asked.source_sentence), self.embed(asked.sentences)
            return {"similarities": cos_sim(*rows)[0].tolist()}
        if "sentences" in fields:
            pairs = self._read(fields, _Pairs).sentences
            if {type(each) for each in pairs} != {tuple} and list(map(type, pairs)) != [str, str]:
                raise BadInput(f"{self.task} takes a pair of texts, or a list of pairs.")
            return {"scores": self.model.predict(pairs, **_QUIET).tolist()}
        asked = self._read(fields, _Query)
        ranks = self.model.rank(
            asked.query, asked.texts, return_documents=asked.return_documents, **_QUIET
        )
        return [{"index": each.pop("corpus_id"), **each} for each in ranks]

    def embed(self, texts: str | list[str]) -> Any:
        return self.model.encode(texts, **_QUIET)

    def count_tokens(self, texts: list[str]) -> int:
        """Refuses a text that `embed` would cut."""
        model, total = self.model, 0
        limit, prompt = model.max_seq_length, model.prompts.get(model.default_prompt_name, "")
        for index, text in enumerate(texts):
            is_huge = len(text) > limit * MOST_CHARS_PER_TOKEN
            if is_huge or (count := len(model.tokenizer.encode(prompt + text))) > limit:
                raise TooLong(
                    f"`input` {index} has over {limit} tokens, which is this model's limit."
                )
            total += count
        return total

    def _read(self, fields: dict[str, Any], kind: type) -> Any:
        try:
            asked: Any = msgspec.convert(fields, kind)
        except msgspec.ValidationError as error:
            raise BadInput(f"These are not the `inputs` of {self.task}: {error}.") from None
        if [] in fields.values():
            raise BadInput("The list of texts is empty.")
        return asked
