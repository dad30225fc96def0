"""Pipelines for the tests and the benchmark of `diagnose`: each cause planted in two forms, and healthy ones.

Each function takes a folder for its files, and returns a loader and a step. It imports the library that it
needs itself, as a fork inherits all that is loaded.
"""

import copy
import functools
import io
import random
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    get_worker_info,
    random_split,
)
from workloads import Waiting, bucketed_text, jpegs

import dlkit

RNG = np.random.default_rng(0)


class Made(Dataset):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Wrapped(Dataset):
    def __init__(self, inner, transform=copy.copy):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.transform(self.inner[index])


def waiting(seconds):
    return lambda batch: time.sleep(seconds)


def padded_text(folder):
    lengths = RNG.lognormal(3.6, 0.7, 3200).clip(4, 400).astype(int)
    data = Made(lambda index: torch.ones(lengths[index], dtype=torch.long), len(lengths))
    model = torch.nn.Sequential(torch.nn.Embedding(9, 128), torch.nn.Linear(128, 256), torch.nn.GELU())
    collate = functools.partial(pad_sequence, batch_first=True)
    return DataLoader(data, 32, shuffle=True, collate_fn=collate), lambda ids: model(ids).sum().backward()


def padded_audio(folder):
    frames = RNG.exponential(120, 1600).astype(int) + 10

    def collate(clips):
        longest = max(clip.shape[1] for clip in clips)
        return {"mel": torch.stack([torch.nn.functional.pad(c, (0, longest - c.shape[1])) for c in clips])}

    data = Made(lambda index: torch.rand(20, frames[index]), len(frames))
    loader = DataLoader(data, 16, shuffle=True, collate_fn=collate, num_workers=1)
    return loader, lambda batch: time.sleep(6e-5 * batch["mel"].shape[2])


def photographs(folder, size, count=8):
    """Enlarged demo photographs."""
    folder.mkdir()
    for number, (pixels, _) in enumerate(jpegs(count)):
        large = np.asarray(Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize(size))
        Image.fromarray(large // 2 + RNG.integers(8, size=large.shape, dtype=np.uint8)).save(
            folder / f"{number}.jpg"
        )
    return sorted(folder.iterdir())


def large_photos_in_a_folder(folder):
    photographs(folder / "large", (2400, 1800))
    data = torch.utils.data.Subset(dlkit.open_dataset(folder / "large"), list(range(8)) * 16)
    return DataLoader(data, 8, shuffle=True), waiting(0.005)


def large_photos_as_bytes(folder):
    blobs = [file.read_bytes() for file in photographs(folder / "blobs", (1600, 1200))]

    def decode(index):
        image = Image.open(io.BytesIO(blobs[index % 8])).convert("RGB")
        return np.array(image.resize((128, 128)))

    return DataLoader(Made(decode, 480), 8, num_workers=2), waiting(0.002)


class Hdf5(Dataset):
    def __init__(self, path, shape, **storage):
        import h5py

        self.open = h5py.File
        with self.open(path, "w") as file:
            file.create_dataset("x", data=RNG.integers(16, size=shape, dtype=np.uint8), **storage)
        self.path, self.length, self.rows = path, shape[0], None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = self.open(self.path)["x"]
        return self.rows[index]


def shuffled_hdf5(folder):
    data = Hdf5(folder / "chunks.h5", (16_384, 3, 32, 32), chunks=(256, 3, 32, 32), compression="gzip")
    return DataLoader(data, 32, shuffle=True), waiting(0.002)


def split_parquet(folder):
    import pyarrow.parquet as pq

    path = folder / "groups.parquet"
    pd.DataFrame(RNG.random((40_000, 32))).rename(columns=str).to_parquet(path, row_group_size=1000)
    group = functools.lru_cache(1)(lambda n: pq.ParquetFile(path).read_row_group(n).to_pandas().to_numpy())
    train, _ = random_split(Made(lambda index: group(index // 1000)[index % 1000].copy(), 40_000), [0.9, 0.1])
    return DataLoader(Wrapped(train), 64, shuffle=True), waiting(0.002)


def lists_of_ints(folder):
    return DataLoader(Made(lambda index: list(range(128)), 32_000), 32, num_workers=2), waiting(0.002)


def dicts_of_fields(folder):
    data = Made(lambda index: {f"f{n}": float(index + n) for n in range(80)}, 32_000)
    return DataLoader(data, 32, num_workers=1), waiting(0.002)


def crop_of_a_recording(folder):
    data = Made(lambda index: torch.zeros(2**23)[:16_000], 300)
    return DataLoader(data, batch_size=None, num_workers=2), waiting(0.002)


def crop_in_collate(folder):
    def collate(clips):
        return {"clip": torch.stack(clips)[:, :8000], "count": len(clips)}

    clip = torch.rand(2**19)
    return DataLoader(Made(lambda index: clip, 3200), 8, num_workers=1, collate_fn=collate), waiting(0.002)


class Database(Dataset):
    """A query takes 2 ms, however many rows it asks for."""

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        time.sleep(0.002)
        return [torch.full((8,), float(index)) for index in indices]


def concatenated(folder):
    return DataLoader(ConcatDataset([Database(), Database()]), 32, shuffle=True), waiting(0.002)


def wrapped_split(folder):
    train, _ = random_split(Database(), [0.8, 0.2])
    return DataLoader(Wrapped(train, torch.neg), 16, shuffle=True, num_workers=1), waiting(0.002)


def pandas_rows(folder):
    frame = pd.DataFrame(RNG.random((20_000, 20))).assign(label=1)
    data = Made(lambda index: frame.iloc[index].drop("label").to_numpy(copy=True), len(frame))
    return DataLoader(data, 64, shuffle=True), waiting(0.001)


def scipy_filter(folder):
    from scipy import ndimage

    image = RNG.random((64, 64))
    data = Wrapped(Made(lambda index: image, 4000), lambda pixels: ndimage.median_filter(pixels, 5))
    return DataLoader(data, 16, num_workers=1), waiting(0.002)


def cache_in_a_dict(folder):
    kept = {}

    def read(index):
        if index not in kept:
            time.sleep(0.002)
            kept[index] = torch.zeros(8)
        return kept[index]

    return DataLoader(Made(read, 2000), 32, shuffle=True, num_workers=2), waiting(0.002)


def cache_in_a_decorator(folder):
    data = Wrapped(Made(functools.cache(Waiting(0.003).__getitem__), 1000))
    return DataLoader(data, 16, num_workers=1), waiting(0.004)


class Curriculum(Waiting):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.epoch


def frozen_curriculum(folder):
    return DataLoader(Wrapped(Curriculum(0, 2000)), 16, num_workers=2, persistent_workers=True), waiting(0.01)


class Reshuffled(IterableDataset):
    def __init__(self):
        self.current_epoch = 0

    def __iter__(self):
        info = get_worker_info()
        order = np.random.default_rng(self.current_epoch).permutation(4000)
        return iter(order[info.id :: info.num_workers] if info else order)


def frozen_shuffle(folder):
    return DataLoader(Reshuffled(), 16, num_workers=2, persistent_workers=True), waiting(0.01)


def seldom_used_generator(folder):
    data = Made(None, 4000)
    data.noise = random.Random(0)
    data.make = lambda index: index + (data.noise.random() if index % 4 == 0 else 0.0)
    return DataLoader(data, 16, shuffle=True, num_workers=2), waiting(0.01)


def seeded_by_worker(folder):
    data = Made(lambda index: np.random.rand(4), 4000)
    return DataLoader(data, 16, num_workers=2, worker_init_fn=np.random.seed), waiting(0.01)


PLANTED = {
    "padding": [padded_text, padded_audio],
    "oversized_images": [large_photos_in_a_folder, large_photos_as_bytes],
    "random_access": [shuffled_hdf5, split_parquet],
    "small_tensors": [lists_of_ints, dicts_of_fields],
    "oversized_storage": [crop_of_a_recording, crop_in_collate],
    "hidden_batched_fetch": [concatenated, wrapped_split],
    "repeated_work": [pandas_rows, scipy_filter],
    "lost_cache": [cache_in_a_dict, cache_in_a_decorator],
    "frozen_epoch": [frozen_curriculum, frozen_shuffle],
    "same_augmentations": [seldom_used_generator, seeded_by_worker],
}


def image_folder(folder):
    return DataLoader(dlkit.demo_dataset(), 16, shuffle=True, num_workers=2), None


def drafted_photos(folder):
    files = photographs(folder / "drafted", (1600, 1200))

    def decode(index):
        with Image.open(files[index % 8]) as image:
            image.draft("RGB", (128, 128))
            return np.array(image.resize((128, 128)))

    return DataLoader(Made(decode, 2000), 16, num_workers=2), waiting(0.002)


def hugging_face(folder):
    import datasets

    table = datasets.Dataset.from_dict({"ids": RNG.integers(9999, size=(8000, 128)), "label": range(8000)})
    table.save_to_disk(folder / "arrow")
    return DataLoader(datasets.load_from_disk(folder / "arrow").with_format("torch"), 32, shuffle=True), None


def hdf5_by_sample(folder):
    data = Hdf5(folder / "rows.h5", (8000, 3, 64, 64), chunks=(1, 3, 64, 64), compression="gzip")
    return DataLoader(data, 32, shuffle=True, num_workers=2), None


def zipped_arrays(folder):
    with zipfile.ZipFile(folder / "arrays.zip", "w") as archive:
        for index in range(2000):
            archive.writestr(str(index), RNG.bytes(16_384))
    opened = functools.cache(lambda: zipfile.ZipFile(folder / "arrays.zip"))
    data = Made(lambda index: np.frombuffer(opened().read(str(index)), np.uint8).copy(), 2000)
    return DataLoader(data, 32, shuffle=True), None


def bucketed(folder):
    return bucketed_text()


def one_hot_rows(folder):
    data = Made(lambda index: torch.nn.functional.one_hot(torch.tensor(index * 7 % 500), 500).float(), 8000)
    return DataLoader(data, 32, shuffle=True), None


def storage_waits(folder):
    return DataLoader(Waiting(0.002, 8000), 16, shuffle=True, num_workers=4), waiting(0.005)


def augmented_stream(folder):
    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            for index in range(info.id, 20_000, info.num_workers) if info else range(20_000):
                yield torch.rand(64) + np.random.rand(), index

    return DataLoader(Stream(), 64, num_workers=2), waiting(0.005)


def slow_step(folder):
    return pandas_rows(folder)[0], waiting(0.2)


HEALTHY = [
    image_folder,
    drafted_photos,
    hugging_face,
    hdf5_by_sample,
    zipped_arrays,
    bucketed,
    one_hot_rows,
    storage_waits,
    augmented_stream,
    slow_step,
]


def healthy(make, folder):
    """Give a pipeline two persistent workers, and a step that is long enough for them to keep up."""
    loader, _ = build(make, folder)
    order = {"batch_size": loader.batch_size, "shuffle": isinstance(loader.sampler, RandomSampler)}
    order = order if loader.batch_size else {"batch_sampler": loader.batch_sampler}
    workers = {"num_workers": 2, "persistent_workers": True}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **order, **workers), waiting(0.1)


def build(make, folder):
    """Make a pipeline with the same data each time."""
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return make(Path(tempfile.mkdtemp(dir=folder)))


def pasted(advice, loader):
    """Run a finding's code beside `loader`, and return the new loader."""
    exec(advice.partition("\n\n")[2], names := {"loader": loader})
    return names["loader"]
