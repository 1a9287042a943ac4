"""Files -> a validated, immutable Job."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from runtime.errors import InputError, located
from runtime.files import read_text
from runtime.job import dag, native, pyschedcl
from runtime.job.decoding import MOST_BYTES, check_depth, decode_json
from runtime.job.model import Job

LINE_FORMATS = {".task": pyschedcl.read_task_list, ".graph": dag.read_dag}  # the jobs that are not JSON, by suffix


def load_job(path: Path, settings: Mapping[str, str] | None = None, search: Sequence[Path] = ()) -> Job:
    """A Tandem job, a PySchedCL spec or graph, a `.task` list or a `dag.graph`. `settings` override params."""
    text = read_text(path, most_bytes=MOST_BYTES)
    with located(path):
        if path.suffix.lower() == ".cl":
            raise InputError("this is a source, not a job; `tandem init` writes a job for it")
        if read_lines := LINE_FORMATS.get(path.suffix.lower()):
            return read_lines(path, text, settings or {}, search)
        document = decode_json(text)
        check_depth(document)
        first = document[0] if isinstance(document, list) and document else document
        if isinstance(first, dict) and "globalWorkSize" in first:
            return pyschedcl.read_specs(path, document, settings or {}, search)
        return native.read_job(path, document, settings or {}, search)
