"""Files -> a validated, immutable Job."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from runtime.errors import located
from runtime.files import read_text
from runtime.job import native, pyschedcl
from runtime.job.decoding import decode_json
from runtime.job.model import Job


def load_job(path: Path, settings: Mapping[str, str] | None = None, search: Sequence[Path] = ()) -> Job:
    """A Tandem job, a PySchedCL spec or a `.task` list. `settings` override params."""
    text = read_text(path)
    with located(path):
        if path.suffix.lower() == ".task":
            return pyschedcl.read_task_list(path, text, settings or {}, search)
        document = decode_json(text)
        if isinstance(document, dict) and "globalWorkSize" in document:
            return pyschedcl.read_spec(path, document, settings or {}, search)
        return native.read_job(path, document, settings or {}, search)
