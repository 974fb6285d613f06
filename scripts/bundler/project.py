"""Where the project keeps things."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Project:
    root: Path = Path(__file__).resolve().parents[2]

    @property
    def package(self) -> Path:
        return self.root / "torch-ext" / "fla"

    @property
    def manifest(self) -> Path:
        return self.root / "build.toml"

    @property
    def hub(self) -> Path:
        """The tests and benchmarks that travel with the bundle."""
        return self.root / "hub"

    @property
    def rules(self) -> Path:
        return self.root / "upstream.toml"

    @property
    def patches(self) -> Path:
        return self.root / "patches"

    @property
    def api(self) -> Path:
        return self.root / "api.json"

    @property
    def breaks(self) -> Path:
        return self.root / "api-breaks.toml"
