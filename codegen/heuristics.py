"""The thresholds that choose between correct ways of running a program, where the cost model does not.

No field decides a result, though some change the order in which a sum is added. Costs are counted in simple
vector operations, and work is loop iterations times their cost.
"""

from symgraph_codegen.records import record


@record
class Heuristics:
    # Specialising a graph to its sizes
    variants_before_general: int = 4  # later variants clip slices at run time, and so need fewer guards
    min_rows_to_unroll: int = 256  # for those earlier variants to keep short last axes literal
    short_axis: int = 64  # a symbol that is only a last axis is short if it is at most this long...
    typical_short_axis: int = 16  # ...and is then planned at this length,
    typical_last_axis: int = 512  # or otherwise at this one
    max_batch_item: int = 1024  # a batch is planned at the lengths seen if no value holds more for each item
    min_planned_batch: int = 256
    # Pairs of (longest, planned): a length that a matmul's schedule depends on gets a variant for each class.
    size_classes: tuple[tuple[int, int], ...] = ((32, 8), (256, 128), (1024, 512))
    min_classified_work: int = 1 << 18  # multiply-adds with weights, for each row
    max_deferred_atoms: int = 32  # in a min or max that is left to run time, so that nesting stays shallow
    max_size_expansions: int = 4  # in simplifying nested maxima; each can double the number of operands
    max_run_time_atoms: int = 8  # a run-time length with more gets a symbol, so that polynomials stay small

    # Rewriting a graph once its sizes are known
    min_sparsity: int = 4  # a value is computed in part if it is over this many times as long as the part
    min_one_hot: int = 16  # a shorter one-hot axis is multiplied faster than it is gathered or scattered
    min_sorted_per_pick: int = 16  # elements of a sorted row for each one that is read, to make it a top-k
    min_saved_work: int = 1 << 16  # multiply-adds, for a product to be reordered or to skip its zeros
    min_turned_rows: int = 16  # of a product that is read transposed, for it to be computed that way round
    max_turned_depth: int = 4096  # beside a deeper one, the copy takes no time, and less memory than panels
    moved_element_cost: int = 8  # of reading or writing an element of a product, in multiply-adds
    max_unmasked_cost: int = 120  # of computing an element that a mask drops; compacting costs about as much

    # Lowering
    max_fused_pieces: int = 4  # a fused concatenation tests every piece at every element
    dense_update_factor: int = 2  # a table with at most this many rows for each index is updated whole

    # Unrolling
    short_loop: int = 8  # a loop with at most this many iterations can be unrolled into registers
    unrolled_reduction: int = 4  # the same, for a reduction with fewer than two long loops around it
    max_unrolled_length: int = 12  # of a loop that is unrolled if that is estimated to pay...
    max_unrolled_copies: int = 36  # ...as long as no task gets more copies of its body,
    max_unrolled_cost: int = 1200  # and its whole family gets no more code than this
    min_piece_width: int = 16  # of a joined array whose pieces are written side by side
    unrolled_sort: int = 12  # a row this short is sorted by a network in line, with no call

    # Placement
    recomputation_bias: float = 1  # multiplies the estimated time of storing a value
    max_inline_cost: int = 400  # of all copies in one reader; bounds code size along a chain
    max_inlined_formula: int = 6  # steps of an outlined formula; a call would cost more than these
    max_recomputed_scalar_cost: int = 24  # of a scalar that each reader computes, outside its loops
    max_masked_copy_cost: int = 4  # of a matmul's operand that is made a block at a time
    max_padded_share: float = 1.5  # a guarded load with this many iterations for each element is a padding
    cached_elements: int = 1 << 16  # a smaller array is cheap to store, so it never counts as expanding
    expansion_factor: int = 8  # how many times larger than its sources an expanding stage is
    max_recomputed_reductions: int = 6  # in a chain of expanding stages

    # Merging two passes over a value into one
    min_one_pass_length: int = 256  # a shorter reduction does not pay for merging the tuples in its lanes
    one_pass_cost: int = 48  # what online softmax or Welford's update adds, which a second pass must exceed
    far_bytes: int = 16 << 20  # a second pass over this much misses the cache...
    far_byte_cost: int = 6  # ...at this cost for each byte of an element

    # Matmuls
    min_matmul_work: int = 1 << 13  # multiply-adds; fewer do not repay compiling the microkernel
    min_step_matmul_work: int = 1 << 10  # the same in a loop's step
    matmul_call_cycles: int = 180  # what one call of the microkernel costs besides its tiles
    narrow_matmul: int = 4  # in a stack or a convolution, the microkernel needs more rows and columns
    max_plain_loops: int = 4  # a convolution with more loops makes a poor nest, however few rows it has
    microkernel_load_cost: float = 0.3  # of loading one operand, relative to a multiply-add
    rare_tile_penalty: float = 1.1  # on every register tile but the usual one, since each must be compiled
    max_matmul_block: int = 128  # rows or columns in one call of the microkernel; more would leave the cache
    symbolic_matmul_block: int = 96  # the same where their number is not known
    min_matmul_block_rows: int = 16
    max_matmul_levels: int = 3  # loops that one call takes as its rows, or as its depth
    nested_block_rows: int = 192  # in a call whose rows run over several loops
    min_panel_reuse: int = 4  # calls that read a right operand, for it to be packed once before them all...
    min_panel_work: int = 1 << 23  # ...if they take this many multiply-adds,
    max_unplanned_rows: int = 8  # with at most this many times the rows that are planned for,
    max_panel_bytes: int = 64 << 20  # and the copy is no larger than this
    max_kept_panel_bytes: int = 4 << 20  # the same through a whole loop, or where threads idle to save memory
    min_triangle_side: int = 64  # of a square left operand whose corners of zeros are skipped
    min_packed_elements: int = 1 << 16  # a copy this large, for one matmul, is made a block at a time

    # Convolutions
    convolves_by_procedures: bool = True  # if not, every one is a plain sum
    min_winograd_work: int = 1 << 24  # multiply-adds of the direct sum; less does not repay compiling
    min_winograd_channels: int = 16
    max_winograd_products: int = 49  # for one tile; the code of the transforms grows with them
    max_winograd_share: float = 0.8  # its estimated time, relative to that of the direct sum
    winograd_transform_cost: float = 5  # of one element of a plane of tiles, in multiply-adds
    winograd_channels: int = 64  # in a block
    winograd_tiles: int = 64  # in a block
    winograd_parts: int = 16  # the work is divided into about this many for the threads...
    winograd_split: tuple[int, int] = (96, 512)  # ...with at least and at most this many tiles in each
    min_planar_work: int = 1 << 19  # multiply-adds, for vectors along rows of pixels
    planar_patch: int = 1024  # results of each output in one part
    max_unrolled_taps: int = 49  # of a depthwise convolution
    typical_lanes: int = 8  # lowering does not know the target
    # These three are in multiply-adds of the microkernel.
    depthwise_cost: float = 3  # of one, with vectors along the groups
    narrow_convolution_cost: float = 12  # of one in a sum that is too narrow for the microkernel
    transposition_cost: float = 30  # of an element

    # Copies that transpose
    min_transposed_side: int = 8  # for a call of the routine
    min_transposed_elements: int = 2048
    long_transposed_side: int = 64  # a side this long takes no further loop
    min_transposed_rows: int = 32  # in a block

    # Layouts
    thin_vectors: float = 4.5  # an axis of fewer vectors makes the scheduler look for a longer one
    min_planned_work: int = 1 << 13  # less work, outside a loop, does not repay the search
    min_layout_gain: float = 1.15  # by which a plan must beat a simpler one

    # Choosing the loop that threads and blocks divide
    parallel_work: int = 1 << 18  # below this, a second thread saves less than it costs
    few_rows: int = 256  # with no more rows than this, a much longer loop is divided instead
    many_rows: int = 4096  # the length of that longer loop, in a reduction
    many_columns: int = 128  # the same in a matmul; a result narrower than this both ways is small
    min_operand_traffic: int = (
        4  # a matmul is divided along its depth if that reads this many times its partials
    )
    long_depth: int = 2048  # a convolution with a small result is divided along a depth this long
    depth_per_column: int = 32  # the same for a convolution's filters, with this much depth for each column
    min_batch_items: int = 4  # a shorter batch loop is not divided
    max_item_elements: int = 1 << 20  # of one item of a batch, if it is to be streamed whole
    partial_result_factor: int = 8  # how many times smaller than a streamed operand a partial result must be
    max_partial_elements: int = 1 << 18  # for a larger result, the operand is streamed again by its columns
    min_recurrent_batch: int = 32  # a recurrent step with a smaller batch is not divided by it
    cached_weight_bytes: int = 768 << 10  # every thread reads all such a step's weights, from its own cache

    # Fusion
    max_sinks: int = 24  # in one nest; more would spill the accumulators
    fuses_scatters: bool = True  # with other loops on one thread, so a gather and its gradient share a pass
    min_private_tables: int = 4  # that a scatter must be able to afford, to be divided among threads...
    min_shared_tables: int = 8  # ...and to join a kernel with far more work
    max_nest_cost: int = 1500
    max_nest_tasks: int = 96  # commits included
    max_nests: int = 32  # in one kernel; LLVM is slow on long functions
    max_fusion_candidates: int = 256  # ready tasks that a new group tries; trying all takes quadratic time
    kept_stream_passes: float = 3  # over a streamed product, to store it and load it in a later kernel
    min_cached_cost: int = 16  # of an operation that is stored for a later nest rather than computed again

    # Tiling
    block_elements: int = 4096  # a few arrays of this size stay in the first-level cache
    conflicting_stride: int = 512  # bytes; lines that lie multiples of this apart share a few sets of a cache
    thread_gap_bytes: int = 8192  # between two threads' blocks of scratch; beyond a prefetcher's reach
    min_short_rows: int = 64  # in a block of short rows
    few_uneven_rows: int = 64  # fewer are cut into an even number of equal blocks
    min_summed_rows: int = 8  # in a block whose columns are summed
    min_contiguous_rows: int = 64  # in a block whose rows are the innermost loop
    max_block_bytes: int = 3 << 20  # of one thread's scratch, in a kernel that streams a matmul
    max_streamed_bytes: int = 16 << 20  # of all threads' smallest blocks there; any more threads stay idle...
    min_streaming_saving: int = 64  # ...unless the stream is this many times larger than their blocks,
    min_streaming_threads: int = 4  # or there are no more than this
    min_item_run_bytes: int = 16 << 20  # of the values between kernels, for those to take an item at a time
    max_chunks: int = 64
    small_partials: int = 1024  # partial results with more elements than this obey the next four limits
    max_partials: int = 32
    max_partial_bytes: int = 96 << 20
    max_streamed_partial_bytes: int = 16 << 20  # in a kernel that streams, to save memory
    rows_per_partial: int = 64
    depth_per_partial: int = 256  # the same for a matmul, whose rows cost little beside its result
    min_partials: int = 4  # takes precedence over `rows_per_partial`
    few_accumulators: int = 16  # this many partial sums are added to in float64 directly

    # Vectorisation
    min_split_elements: int = 1 << 10  # of a nest outside loops that gets a body with no border tests...
    min_split_vectors: int = 4  # ...in a loop of at least this many vectors
    max_border_share: float = 0.2  # of an axis
    max_interleaved_cost: int = 7  # for each register, of a body that takes two vectors at once

    # Splitting a long chain of operations into several loops
    min_fission_elements: int = 1 << 16  # of a nest; fewer do not repay compiling more loops
    min_fission_iterations: int = 4  # of its vector loop
    min_part_latency: int = 24  # cycles
    min_fission_gain: float = 1.06  # by which more parts must beat fewer
    strip_bytes: int = 1024  # of each value that passes between the parts...
    max_passed_values: int = 16  # ...so that they all stay in the first-level cache

    # Procedures
    max_unrolled_work: int = 400  # of an algorithm that becomes straight-line code

    # Linear algebra. A matrix whose shorter side is longer than these goes to LAPACK or the BLAS. Each is
    # about where the two take the same time.
    max_generated_lu: int = 16
    max_generated_cholesky: int = 128
    max_generated_substitution: int = 64
    max_generated_qr: int = 48
    max_generated_eigh: int = 7
    max_generated_svd: int = 12
    max_generated_product: int = 16  # inside the matrix exponential
    diagonal_block: int = 32  # a large substitution is GEMMs between blocks of this side
    adjoint_block: int = 64  # the same for the adjoint of a Cholesky factorisation
    factor_panel: int = 8  # with no LAPACK, a large LU or Cholesky takes this many columns at a time
    min_lockstep_items: int = 4  # a stack this long is vectorised across its matrices...
    max_lockstep_side: int = 16  # ...unless they are larger than a square of this side
    max_lockstep_solver: int = 8  # the same for solvers, whose work barely repays transposing the stack
    max_lockstep_rotated: int = 28  # the same for eigenvalues and singular values
    panel_columns: int = 64  # threads divide the right-hand sides of a solve in multiples of this
    max_panels: int = 8  # each panel reads the whole matrix again

    # Polling for Ctrl-C
    interruptible_work: int = 1 << 30  # longer work runs before the first commit, where it can be stopped
    polled_work: int = 1 << 26  # a kernel with more work polls once a block
    strip_work: int = 1 << 22  # a block with more work polls in its outer loops too
    step_work_between_polls: int = 1 << 20  # in a sequential loop
    step_overhead: int = 64  # scalar code does far less in a cycle than the vector code that work counts

    # Memory
    max_slot_waste: int = 4  # a buffer may reuse a slot up to this many times its size
    history_strip: int = 1024  # steps of a growing history that numba and CUDA reserve at a time, at most

    # Emitting LLVM IR
    long_call_work: int = 1 << 22  # in a call with this much work, minor functions are compiled as `optnone`
    cold_share: float = 0.002  # a kernel with less than this share of the work is minor
    max_optimized_slots: int = 200  # with more, the code that places them is `optnone`: LLVM is superlinear
    min_shared_statements: int = 48  # that equal nests must save, to be cut out of their kernels and called
    prefetched_bytes: int = 2 << 20  # an array this large misses the second-level cache, so loads prefetch
    prefetch_distance: int = 4096  # in bytes
    min_shared_operations: int = 24  # in a nest over a block of rows, for its equals to call one function
    max_function_values: int = 500  # once a kernel's function has so many, its further nests go into another
    min_early_values: int = 500  # in the kernels that go to LLVM while later ones are emitted
    min_module_text: int = 8000  # characters; each module that is split off costs LLVM a few milliseconds
