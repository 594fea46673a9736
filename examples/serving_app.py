"""An embedding service whose concurrent requests share calls of the model.

Serve it with `uvicorn serving_app:app`. Run as a script, it serves itself on a free port and sends 64 requests.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import aiohttp
import torch
import transformers
import uvicorn
from fastapi import Body, FastAPI, HTTPException

import aioloader


class Embedder:
    def __init__(self) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to(self.device)
        self.batches = 0

    def tokenize(self, texts: list[str]) -> transformers.BatchEncoding:
        return self.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")

    def embed(self, tokens: transformers.BatchEncoding) -> torch.Tensor:
        self.batches += 1
        # The mask keeps padding out, so a text's vector does not depend on the others in its batch.
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize(states.sum(1))


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    embedder = app.state.embedder = Embedder()
    async with aioloader.Batcher(
        embedder.embed, max_size=32, max_wait=0.005, collate=embedder.tokenize, device=embedder.device, max_queue=512
    ) as app.state.batcher:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed(text: str = Body(embed=True)) -> list[float]:
    try:
        vector = await app.state.batcher.submit(text)
    except aioloader.Overloaded:
        raise HTTPException(503, "too many requests are waiting", {"Retry-After": "1"}) from None
    return vector.tolist()


@contextlib.asynccontextmanager
async def serving() -> AsyncIterator[str]:
    """The app under uvicorn, and its URL. Connections wait in the socket's backlog while the model loads."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


async def ask(url: str, texts: list[str]) -> torch.Tensor:
    async def one(text: str) -> list[float]:
        async with session.post(f"{url}/embed", json={"text": text}) as response:
            return await response.json()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        return torch.tensor(await asyncio.gather(*map(one, texts)))


async def main() -> None:
    texts = ["A cat naps on the sofa", "A kitten sleeps", *(f"Invoice {number} is overdue" for number in range(62))]
    async with serving() as url:
        vectors = await ask(url, texts)
    nearest = texts[1 + int((vectors[1:] @ vectors[0]).argmax())]
    print(f"{len(texts)} requests in {app.state.embedder.batches} batches; nearest to {texts[0]!r}: {nearest!r}")


if __name__ == "__main__":
    asyncio.run(main())
