"""What reading a damaged zip file raises."""

import lzma
import zipfile
import zlib

ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, RuntimeError, ValueError)
