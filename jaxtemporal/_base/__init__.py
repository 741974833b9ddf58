"""What every layer shares: statuses, checks on arguments, printing and saving."""

from ._arrays import MOST_STEPS, Numbers, as_count, as_nonnegative, as_numbers, as_rewards
from ._arrays import as_scalar, as_seed, bit_length, check_shape, float_dtype, ratio
from ._display import Printable, as_text, format_numbers, format_status, format_table, html_table
from ._files import locked, pack, replace_whole, unpack
from ._parts import Domain, Part, check_fields, promised
from ._status import SolveError, Status, first_failure, has_failed, nan_on_failure, no_derivative
from ._status import raise_on_failure, require
