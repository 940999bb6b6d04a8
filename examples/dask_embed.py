"""Embeds a corpus on a Dask cluster. The model is compiled once, here, and each worker loads that artifact once.

    python examples/dask_embed.py corpus.txt -o vectors.npy
    python examples/dask_embed.py corpus.txt -o vectors.npy --scheduler tcp://HOST:8786 --target x86-64-v3

Needs the `dask` extra: pip install '.[dask]'. Workers need only dask, distributed and this release of brograph.
"""

import argparse
import contextlib
import itertools
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Worker, WorkerPlugin, as_completed, get_worker
from embed import BATCH_SIZE, MODEL, MODEL_FILES, Encoder, read_documents
from hub import find_model

import brograph as bg

# For each thread of the cluster. Enough to keep it busy, without holding the tokens of the whole corpus.
BATCHES_IN_FLIGHT = 4


class Model(WorkerPlugin):
    """Dask sets this up on every worker, also on one that joins later or takes the place of a dead one."""

    def __init__(self, artifact: bytes) -> None:
        self.artifact = artifact

    def setup(self, worker: Worker) -> None:
        # The worker removes its folder when it ends.
        (path := Path(worker.local_directory, f"{uuid.uuid4()}.bgx")).write_bytes(self.artifact)
        self.program, self.artifact = bg.load(path), b""
        with contextlib.suppress(PermissionError):  # Windows deletes no file that is mapped.
            path.unlink()


def embed_batch(model: str, threads: int, tokens: dict[str, np.ndarray]) -> np.ndarray:
    with bg.options(threads=threads):
        return get_worker().plugins[model].program(**tokens).numpy()


def embed_corpus(
    client: Client, encoder: Encoder, documents: list[str], threads: int = 1, targets: Sequence[str] = ()
) -> Iterator[tuple[int, np.ndarray]]:
    """Each batch's first row and its vectors, as they arrive. Dask runs again whatever is lost with a worker."""
    name = f"brograph-{uuid.uuid4()}"  # Others may be using the cluster.
    with tempfile.TemporaryDirectory() as folder:
        encoder.program.save(path := Path(folder, "model.bgx"), targets=targets)
        client.register_plugin(Model(path.read_bytes()), name)
    starts, running, arrivals = iter(range(0, len(documents), BATCH_SIZE)), {}, as_completed(loop=client.loop)

    def top_up() -> None:
        wanted = BATCHES_IN_FLIGHT * max(sum(client.nthreads().values()), 1)
        for start in itertools.islice(starts, max(wanted - len(running), 0)):
            tokens = encoder.tokenize(documents[start : start + BATCH_SIZE])
            future = client.submit(embed_batch, name, threads, tokens, pure=False)
            running[future] = start
            arrivals.add(future)

    try:
        top_up()
        for future in arrivals:
            yield running.pop(future), future.result()
            top_up()
    finally:
        client.unregister_worker_plugin(name)


@contextlib.contextmanager
def connect(scheduler: str | None, workers: int) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        cluster = scheduler or stack.enter_context(
            LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        )
        yield stack.enter_context(Client(cluster))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="UTF-8 text, one document a line; empty lines are left out")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .npy file, with a row for each document")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--scheduler", help="the address of a cluster (default: start one at 127.0.0.1)")
    where.add_argument("--workers", type=_count, help="processes of the local cluster (default: enough for every CPU)")
    parser.add_argument("--threads", type=_count, help="for each batch (default: 1, or a local worker's share)")
    parser.add_argument("--target", action="append", default=[], help="the workers' CPU, if not this one; repeatable")
    args = parser.parse_args(argv)
    threads = args.threads or max(CPU_COUNT // (args.workers or CPU_COUNT), 1)
    try:
        if args.output.is_dir() or not args.output.parent.is_dir() or args.output.resolve() == args.file.resolve():
            raise ValueError(f"--output must be a file, not the corpus, in a folder that exists: {args.output}")
        documents = read_documents(args.file)
        encoder = Encoder(find_model(args.model, MODEL_FILES))
        vectors = np.empty((len(documents), encoder.program.outputs[0].shape[1]), np.float32)
        with connect(args.scheduler, args.workers or max(CPU_COUNT // threads, 1)) as client:
            for start, batch in embed_corpus(client, encoder, documents, threads, args.target):
                vectors[start : start + len(batch)] = batch
        with args.output.open("wb") as file:
            np.save(file, vectors)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{args.output}: {len(vectors)} vectors of {vectors.shape[1]}")


if __name__ == "__main__":
    main()
