"""Real tables: reading them, binning their states, and analysing them."""

from ._document import Cells, Heading, Row, as_csv, as_html
from ._log import DELIVERY_LOG, EXAMPLE_LOG
from .analysis import AATest, Analysis, Diagnosis, Ratio, aa_test, analyze
from .planning import Plan, plan
