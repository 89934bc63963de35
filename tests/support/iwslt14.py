"""Writes archives with the layout of IWSLT14's de-en.tgz."""

import io
import tarfile

TEST_SETS = ["TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"]


def write_archive(path, files):
    """Write a .tgz archive from a mapping of file names to text, and return `path`."""
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"de-en/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return path
