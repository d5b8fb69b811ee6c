"""The page of the library of recordings."""

from workbench.app.data_page import DataPage


def build_page() -> DataPage:
    return DataPage()
