"""All that knows XLA, cores and devices: compiling, kernels, batching, threads and probes."""

from ._batching import flat_vmap, in_small_batches, map_in_tiles, over_chains, vmap_in_tiles
from ._compiling import as_one_kernel, call_compiled, is_eager, jit_loop, jit_solver, solving_once
from ._compiling import shared_length, written_out
from ._devices import Devices, check_memory, copy_to_each, free_memory, from_each_host
from ._devices import local_devices, on_cpu, on_each_device, placed
from ._draws import MOST_DRAWS, split_draws
from ._kernels import BLOCK, FEWEST_LANES, MOST_STATES_IN_LANES, add_at, add_up, cell_sums, constant
from ._kernels import diagonal, dot, einsum, fused_sum, greatest, greatest_in_batch, high_word
from ._kernels import look_up, matmul, matvec, one_hot, row_sums, scan_steps, scatter, vecmat
from ._kernels import blocks_at_once, scan_blocks, sum_of_products
from ._memory import free_host_memory
from ._rewriting import with_fused_products
from ._threads import cores, exclusive, fill_on_cores, side_by_side, workers
from ._traced import Traced, calls_lapack, depends_on_argument, fits_one_kernel
