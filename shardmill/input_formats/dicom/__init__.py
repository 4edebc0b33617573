"""DICOM files and series, read with pydicom."""
