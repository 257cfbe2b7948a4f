"""The exporters that an experiment's settings ask for."""

from ..settings.export import ExportSettings
from .exporter import Exporter
from .gguf_files import GgufExporter


def exporters(settings: ExportSettings) -> list[Exporter]:
    return [GgufExporter(settings.gguf)] if settings.gguf else []
