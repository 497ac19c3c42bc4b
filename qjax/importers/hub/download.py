"""One repository on the hub. A file that could not be fetched is not thereby a file that it lacks."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from qjax.errors import QjaxError, require


class AbsentFileError(QjaxError):
    """The repository has no such file or, in offline mode, its copy in the cache has none."""


class Repository:
    def __init__(self, name: str, address: str) -> None:
        """`address` is owner/model, or owner/model@revision. Errors call it `name`."""
        self._name = name
        self._id, pinned, revision = address.partition("@")
        if pinned and not revision:
            raise QjaxError(f"Name a branch, a tag or a commit after the @ of {name}, or leave the @ out.")
        self._pin = {"revision": revision} if pinned else {}
        self._hub, self._errors = require("huggingface_hub", "hub"), require("huggingface_hub.errors", "hub")

    def download(self, file: str) -> Path:
        errors, name = self._errors, self._name
        try:
            return Path(self._hub.hf_hub_download(self._id, file, **self._pin))
        except errors.LocalEntryNotFoundError as error:
            raise self._not_fetched(file, error.__cause__) from error
        except errors.EntryNotFoundError as error:
            raise self._absent(file) from error
        except errors.RevisionNotFoundError as error:
            raise QjaxError(
                f"The Hugging Face hub has no such revision as {name}. Name a branch, a tag or a commit."
            ) from error
        except errors.GatedRepoError as error:
            raise QjaxError(
                f"{name} is gated. Ask for access on its page on the Hugging Face hub, "
                "and log in with `hf auth login`."
            ) from error
        except Exception as error:  # The client also lets its HTTP library's own errors through.
            raise QjaxError(
                f"Cannot get {file} of {name} from the Hugging Face hub: {_first_line(error)} "
                "Check the name (hf:owner/model), and log in with `hf auth login` if the model is private."
            ) from error

    def _not_fetched(self, file: str, cause: BaseException | None) -> QjaxError:
        """The client notes the hub's own 404 in its cache. A mirror's is a failure to it, so we do."""
        cached = Path(self._hub.constants.HF_HUB_CACHE, "--".join(["models", *self._id.split("/")]))
        note = cached / ".qjax-absent" / quote(f"{file}@{self._pin.get('revision', 'main')}", safe="@")
        if getattr(getattr(cause, "response", None), "status_code", None) == 404:
            with suppress(OSError):  # The cache is read-only, or holds nothing of this repository.
                note.parent.mkdir(exist_ok=True)
                note.touch()
            return self._absent(file)
        known = self._hub.try_to_load_from_cache(self._id, file, **self._pin)
        if known is self._hub._CACHED_NO_EXIST or note.exists():
            return self._absent(file)
        if isinstance(cause, self._errors.OfflineModeIsEnabled):
            return AbsentFileError(
                f"HF_HUB_OFFLINE is set, and {file} of {self._name} is not in the cache. "
                "Connect and unset it, or download the model elsewhere and give its folder."
            )
        return QjaxError(
            f"Cannot reach the Hugging Face hub to ask for {file} of {self._name}, which is not in its cache"
            f"{f' ({_first_line(cause)})' if cause else ''}. Try again, or download the model elsewhere and "
            "give its folder. If the cache holds all of the model, set HF_HUB_OFFLINE=1."
        )

    def _absent(self, file: str) -> AbsentFileError:
        is_weights = file.endswith(".safetensors")
        pickles = " qjax reads weights as safetensors only, never as pickles." if is_weights else ""
        return AbsentFileError(f"{self._name} has no {file}. Check the name.{pickles}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
