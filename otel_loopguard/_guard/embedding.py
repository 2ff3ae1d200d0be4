"""An embedder on sentence-transformers, for users who choose it."""

from .._core.checks import PolicyError


class SentenceTransformerEmbedder:
    """Compares thoughts by meaning. Needs the extra `embeddings`.

    The model is loaded here, and downloaded first if need be, so that no span hook does I/O. It runs only for
    steps that brought nothing new.

    Args:
        model: A name on Hugging Face, or a folder.
    """

    def __init__(self, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise PolicyError(
                "SentenceTransformerEmbedder needs sentence-transformers: install otel-loopguard's extra 'embeddings'"
            ) from error
        self._model = SentenceTransformer(model)

    def __call__(self, text: str, /) -> list[float]:
        return list(self._model.encode(text, show_progress_bar=False).tolist())
