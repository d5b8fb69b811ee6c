"""Parcellated fMRI: directories of tables, XCP-D and Algonauts."""
