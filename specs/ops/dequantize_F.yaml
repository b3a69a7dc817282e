op: dequantize_{format}
kind: dequantize
inputs:
  w: {format: any, layout: [N, K]}
output:
  y: {dtype: f32, layout: [N, K]}
