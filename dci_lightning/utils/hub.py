"""Names on the Hugging Face Hub."""

import re

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
