# Gives y, and one y_scale and y_zero_point for the whole tensor, as ONNX's DynamicQuantizeLinear does.
op: quantize_u8_dynamic
kind: reduce
inputs:
  x: {dtype: f32, layout: [...]}
output:
  y: {dtype: u8, layout: [...], grid: {dynamic: true, symmetric: false}}
over: [...]
