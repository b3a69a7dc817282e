"""What must hold of every job that the planner makes, for any instruction set and processor. No kernel is compiled."""

import ctypes
import dataclasses
import math
import random

import pytest
from op_cases import CASES

from kgen.emitters.c.gemm import foldings, gemm_kernels
from kgen.emitters.c.igemm import igemm_kernels
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.iterator import iterator_kernels
from kgen.emitters.c.packing.weights import WeightsPacking
from kgen.emitters.c.planner_records import Iteration, Processor, Schedule
from kgen.emitters.c.records import ALIGNMENT, Way, Work, settings
from kgen.errors import TensorError
from kgen.ir.attributes import read_attributes
from kgen.ir.binding import bind, summed_last
from kgen.ir.problem import MatrixShape, Strided
from kgen.ir.split import split
from kgen.ops.library import load_op
from kgen.reference.samples import sample_shape
from kgen.runtime import records
from kgen.runtime.c import native, planner

GEMMS = ("linear_w8a8", "linear_fp8", "linear_q4_k", "linear_q4_k_a8", "linear_q8_0_a8", "linear_tq1_0_a8")
PROCESSOR = Processor(8, 32 << 10, 1 << 20)


def size(rng, bits):
    return int(2 ** rng.uniform(0, bits))


def processor(rng):
    return Processor(rng.choice([1, 2, 7, 64]), rng.choice([32, 48]) << 10, rng.choice([256, 2048]) << 10)


def dense_kernels(op, isa):
    return gemm_kernels(op, isa, (WeightsPacking(next(foldings(op, isa))),))


def jobs_of(kernels, problem, cores):
    """Of every candidate. With no choice, the planner takes the first."""
    jobs = [planner.plan_job(kernels, problem, cores, choice) for choice in planner.candidates(kernels, problem, cores)]
    assert list(settings(planner.plan_job(kernels, problem, cores))) == list(settings(jobs[0]))
    for job in jobs:
        assert 1 <= job.threads <= cores.threads and job.scratch_bytes % ALIGNMENT == 0
    return jobs


def drawn_problems(rng, is_gemm, count):
    """The cases of every kind, at other sizes, and with their inputs in any order in memory."""
    cases = [case for case in CASES if case.op.is_gemm == is_gemm and not case.op.formatted]
    cases = [case for case in cases if len(split(case.op, frozenset())) == 1]
    for case in rng.choices(cases, k=count):
        op, attributes = case.op, read_attributes(case.op, case.attributes)
        sizes = {axis: size(rng, 9) if axis in tuple("BMNKHW") else old for axis, old in case.sizes.items()}
        tensors = {}
        for slot in op.input_slots:
            shape = sample_shape(op, op.owner(slot), slot, sizes, attributes)
            stored = Strided.stored(shape, rng.sample(range(len(shape)), len(shape)))
            tensors[slot.name] = Strided.dense(shape) if rng.random() < 0.5 or summed_last(op, slot, stored) else stored
        try:
            yield from bind(op, tensors, attributes)
        except TensorError:  # as a window that is larger than the image
            continue


def test_dense_gemms_are_cut_into_whole_tiles_and_float_sums_keep_their_order():
    rng = random.Random(0)
    for _ in range(150):
        op, isa = load_op(rng.choice(GEMMS)), rng.choice(list(ISAS.values()))
        shape = MatrixShape(size(rng, 20), size(rng, 17), size(rng, 15) - 1)
        kernels = dense_kernels(op, isa)
        jobs = jobs_of(kernels, shape, processor(rng))
        for job in jobs:
            gemm, w, super_block = job.gemm, job.gemm.weights[0], kernels.kernel_set.gemm.weights[0].super_block
            assert gemm.mc % gemm.mr == gemm.block_rows % gemm.mr == w.kc % super_block == 0
            assert 0 <= w.padded_k - shape.k < super_block and gemm.pack_threads <= job.threads
            summed_rows = gemm.block_rows if w.kc < w.padded_k else gemm.mr
            assert job.scratch_bytes >= gemm.sums + summed_rows * w.tile_panels * isa.vector_bytes
            assert gemm.is_in_place or job.shared_bytes >= gemm.mc * w.x_bytes
        assert op.x.compute_block or op.x.dtype.is_integer or len({job.gemm.weights[0].kc for job in jobs}) == 1


def test_iterator_tiles_cover_the_loops_and_their_buffers_lie_apart():
    rng = random.Random(1)
    for problem in drawn_problems(rng, False, 150):
        isa = rng.choice(list(ISAS.values()))
        for job in jobs_of(iterator_kernels(problem.op, isa), problem, processor(rng)):
            tiles = job.iterator
            columns, rows, *outer = tiles.sizes
            last = columns - (tiles.column_tiles - 1) * tiles.tile_columns
            assert last < tiles.tile_columns + isa.lanes and (last >= isa.lanes or tiles.column_tiles == 1)
            assert 0 < rows - (tiles.row_tiles - 1) * tiles.tile_rows <= tiles.tile_rows
            assert job.items == tiles.row_tiles * tiles.column_tiles * math.prod(outer)
            operands = tiles.operands[: tiles.operand_count]
            ends = [*(operand.buffer for operand in operands[1:]), tiles.own_scratch]
            for operand, end in zip(operands, ends, strict=True):
                if operand.way in (Way.WRITTEN, Way.PICKED) and tiles.work != Work.COPY:
                    assert operand.pitch >= max(last, tiles.tile_columns) * operand.bytes
                    assert operand.buffer + tiles.tile_rows * operand.pitch <= end
            assert tiles.own_scratch < tiles.part_bytes <= job.scratch_bytes + job.shared_bytes


def test_output_tiles_cover_the_image_and_sums_keep_their_order():
    rng = random.Random(2)
    for problem in drawn_problems(rng, True, 100):
        cores = processor(rng)
        jobs = jobs_of(igemm_kernels(problem.op, rng.choice(list(ISAS.values()))), problem, cores)
        for job in jobs:
            igemm = job.igemm
            assert all(0 < a.total - (a.output_tiles - 1) * a.output_tile <= a.output_tile for a in igemm.axes)
            tiles = math.prod(igemm.outer) * math.prod(axis.output_tiles for axis in igemm.axes)
            assert job.items == tiles * igemm.rhs_blocks and job.task_items >= 1
            places = [igemm.k_table, igemm.row_table, igemm.row_sums, igemm.column_sums, igemm.sums, igemm.rhs_block]
            assert places == sorted(places) and igemm.rhs_block <= igemm.input_tile <= job.scratch_bytes
            assert job.workspace_bytes == cores.threads * job.scratch_bytes + ALIGNMENT
        assert len({job.igemm.kc for job in jobs}) == 1


def test_an_empty_call_has_no_candidate_and_a_job_with_no_work():
    kernels = dense_kernels(load_op("linear_w8a8"), ISAS["avx2"])
    for shape in (MatrixShape(0, 8, 8), MatrixShape(8, 0, 8)):
        job = planner.plan_job(kernels, shape, PROCESSOR)
        assert planner.candidates(kernels, shape, PROCESSOR) == [] and job.items == job.workspace_bytes == 0


def test_every_value_of_a_long_launch_is_a_candidate():
    launch = (("c", "block_m", tuple(range(1, 101))), ("c", "block_k", (64, 128, 256)), ("c", "threads", (2,)))
    kernels = dense_kernels(dataclasses.replace(load_op("linear_q4_k_a8"), launch=launch), ISAS["avx2"])
    assert len(planner.candidates(kernels, MatrixShape(500, 64, 512), PROCESSOR)) == 300


@pytest.mark.parametrize(
    ("shape", "choice", "is_taken"),
    [
        ((100, 512, 1024), None, True),
        ((128, 512, 1024), None, True),
        ((129, 512, 1024), None, False),
        ((64, 512, 1024), None, False),
        ((100, 512, 2048), None, False),
        ((100, 512, 1024), "gemm tile_m=99 tile_n=16 block_m=64 block_k=256 threads=8", False),
        ((100, 512, 1024), "gemm colour=blue", False),
    ],
)
def test_a_tuning_record_serves_its_bucket_if_it_is_a_candidate(tmp_path, monkeypatch, shape, choice, is_taken):
    kernels, measured = dense_kernels(load_op("linear_q4_k_a8"), ISAS["avx2"]), MatrixShape(100, 512, 1024)
    second = planner.candidates(kernels, measured, PROCESSOR)[1]
    monkeypatch.setattr(records, "folder", lambda: tmp_path)
    stored = {"shape": measured._asdict(), "choice": choice or str(second)}
    records.store(records.TuningRecord(version=1, key="key", seconds=1, **stored))
    tuned = planner.tuned_schedules("key", measured)
    find = ctypes.CFUNCTYPE(ctypes.POINTER(Schedule), *[ctypes.c_void_p] * 4, ctypes.c_int64)
    arguments = map(ctypes.byref, (kernels.kernel_set, Iteration(*shape), PROCESSOR, tuned))
    found = find(("kgen_tuned", native.runtime()))(*arguments, len(tuned))
    assert (bytes(found[0]) if found else None) == (bytes(planner.schedule_of(second)) if is_taken else None)
