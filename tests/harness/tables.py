"""Writes small tables, and opens pipelines over them."""

import json

import numpy as np

from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.toy import write_pipelines

IMAGE = {"type": "image", "size": 8}


def hugging_face(pictures, labels=None, classes=None, names=None, **columns):
    """An Arrow table as the datasets library writes one."""
    import pyarrow as pa

    names = names or [f"{number}.jpg" for number in range(len(pictures))]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    cells = [{"bytes": data, "path": name} for data, name in zip(pictures, names, strict=True)]
    table = pa.table(
        {"image": pa.array(cells, kind), **({"label": labels} if labels else {}), **columns}
    )
    features = {"image": {"_type": "Image"}}
    features |= {"label": {"names": classes, "_type": "ClassLabel"}} if classes else {}
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


def write_table(path, table, rows=None, **settings):
    """`rows` are those of a row group, or of a record batch."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(table) if isinstance(table, dict) else table
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows, **settings)
    else:
        new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**settings)) as writer:
            writer.write_table(table, rows)
    return path


class Served:
    """One pipeline, "it", in a file in `folder`. Without `recipe=None`, it gives small pictures."""

    def __init__(self, folder, source, recipe=IMAGE, **entry):
        entry |= {"source": source, **({"recipe": recipe} if recipe else {})}
        self.file = write_pipelines(folder, it=entry)
        self.pipeline = open_pipeline(self.file, "it")
        self.classes = self.pipeline.meta(self.pipeline.default).get("classes")

    def batches(self, size=10_000, epochs=1, shuffle=False, **arguments):
        return list(undisturbed(self.file, "it", size, epochs, shuffle, **arguments))

    def batch(self, **arguments):
        """A whole epoch, with lists in place of its arrays of numbers."""
        (batch,) = self.batches(**arguments)
        return {
            k: v.tolist() if isinstance(v, np.ndarray) and v.ndim == 1 else v
            for k, v in batch.items()
        }

    @property
    def notices(self):
        return "\n".join(self.pipeline.notices())


def table(folder, path, recipe=IMAGE, **options):
    return Served(folder, {"type": "table", "path": path, **options}, recipe)
