import asyncio
import os
import time
from pathlib import Path

import psutil

from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.pool import Pool
from tests.harness.batches import open_pipeline
from tests.harness.processes import is_running
from tests.harness.toy import Gate, Toy, toy_entry, write_pipelines


class HangsOnceGated(Toy):
    def __init__(self, options, source):
        super().__init__(options, source)
        if Path(options.gate).exists():
            Path(f"{options.gate}.entered").write_text(f"{os.getpid()} 0\n")
            time.sleep(3600)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def test_a_process_that_hangs_over_a_version_ends_with_that_version(tmp_path):
    gate = Gate(tmp_path / "gate")
    entry = toy_entry(gate=str(gate.path), type=f"{__name__}:HangsOnceGated")
    pool = Pool(Catalog.of(open_pipeline(write_pipelines(tmp_path, it=entry), "it")), 1, None)
    gate.open()

    async def run():
        starting = asyncio.create_task(pool.start())
        try:
            await until(lambda: gate.entered)
            process, pool.pipelines = psutil.Process(gate.entered[0]), {}
            await until(lambda: not is_running(process))
            await starting
        finally:
            await pool.close()
        assert pool.restarts == 0

    asyncio.run(run())
