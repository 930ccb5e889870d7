"""Downloads Multi30k (Elliott, Frank, Sima'an and Specia, 2016), for research and education."""

import hashlib
import http.client
import urllib.request
from collections.abc import Mapping

from etils import epath

from attn_jax import notices
from attn_jax.errors import UserError
from attn_jax.storage import as_path, cache_folder, check_cache_is_writable, write_whole

URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
SHA256 = {
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
}
FRENCH_SHA256 = {  # Elliott, Frank, Barrault, Bougares and Specia, 2017
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
}


def fetch(url: str = URL, sums: Mapping[str, str] = SHA256) -> epath.Path:
    """The cache folder, with every file in it and checked."""
    folder = as_path(cache_folder("multi30k"))

    def is_right(name: str, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == sums[name]

    def is_there(name: str) -> bool:
        return (folder / name).exists() and is_right(name, (folder / name).read_bytes())

    needed = [name for name in sums if not is_there(name)]
    if needed:
        check_cache_is_writable(folder)
    for done, name in enumerate(needed):
        notices.say(f"Downloading {url}/{name}")
        try:
            with urllib.request.urlopen(f"{url}/{name}", timeout=30) as response:
                content = response.read()
            problem = None if is_right(name, content) else "its SHA-256 sum is wrong"
        except (OSError, http.client.HTTPException) as error:
            problem = str(error)
        if problem:
            raise UserError(
                f"Could not download {name} ({problem}). Put {', '.join(needed[done:])} from {url} "
                f"into {folder}, or set data.path to a folder that holds them."
            )
        write_whole(folder / name, content)
    return folder
