// The Hadamard op on a shared array `head` of kSize floats. Every thread must call it, after a barrier.

void transform_head(uint order) {
  for (uint stride = 1; stride < order; stride *= 2) {
    const float scale = 2 * stride == order ? inversesqrt(float(order)) : 1;
    for (uint pair = THREAD; pair < kSize / 2; pair += kThreads) {
      const uint i = pair / stride * 2 * stride + pair % stride;
      const vec2 x = vec2(head[i], head[i + stride]);
      head[i] = (x.x + x.y) * scale;
      head[i + stride] = (x.x - x.y) * scale;
    }
    barrier();
  }
}
