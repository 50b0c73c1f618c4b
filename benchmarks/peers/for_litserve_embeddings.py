"""LitServe's OpenAI route. Arguments: the port, the model, and a batch's wait in seconds."""

import sys

import litserve


class Api(litserve.LitAPI):
    def setup(self, device):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(sys.argv[2], device="cpu")

    def predict(self, texts):
        return self.model.encode(texts, show_progress_bar=False)


if __name__ == "__main__":
    spec = litserve.OpenAIEmbeddingSpec()
    api = Api(max_batch_size=32, batch_timeout=float(sys.argv[3]), spec=spec)
    litserve.LitServer(api, accelerator="cpu").run(
        host="127.0.0.1",
        port=int(sys.argv[1]),
        num_api_servers=1,
        log_level="warning",
        access_log=False,
        generate_client_file=False,
    )
