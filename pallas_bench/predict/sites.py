"""Shows a site, which is a file and a line as "path:12", to a reader."""

import linecache
import re


def shortened(site: str) -> str:
    """Drops the folders above an installed package."""
    return re.sub(r".*/(site-packages|kernels(?=/pallas_kernels))/", "", site)


def source_line(site: str) -> str:
    """Returns the line's text, or "" if the site names no line that can be read."""
    file, _, line = site.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdigit() else ""
