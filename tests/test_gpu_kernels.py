from benchmarks.gpu_kernels import kernels

MODULE = """HloModule example

%fused (a: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  ROOT %b = f32[4]{0} negate(%a)
}

%body (p: (f32[4])) -> (f32[4]) {
  %p = (f32[4]{0}) parameter(0)
  %x = f32[4]{0} get-tuple-element(%p), index=0
  %y = f32[4]{0} fusion(%x), kind=kLoop, calls=%fused
  ROOT %t = (f32[4]{0}) tuple(%y)
}

ENTRY %main (p: (f32[4]), m: bf16[2,3]) -> (f32[4]) {
  %p = (f32[4]{0}) parameter(0)
  %m = bf16[2,3]{1,0} parameter(1)
  %g = (bf16[2,2]{1,0}, s8[99]{0}) custom-call(%m, %m), custom_call_target="__cublas$gemm"
  %f = (pred[5]{0}, f32[]) fusion(%m), kind=kInput, calls=%fused
  ROOT %w = (f32[4]{0}) while(%p), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_kernels_count_once_a_trip_and_write_their_results_but_not_their_workspace():
    assert kernels(MODULE) == [(1, 2 * 4), (1, 5 + 4), (3, 4 * 4)]
