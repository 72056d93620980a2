// Keeps a run's drafted rows, by all of its workgroups: `across` of them for each head.
void journal(Floats from, Floats to, uint width, Run run, uint across, uint heads) {
  const uint first = (run.first_row + run.count - run.drafted) * width;
  const uint threads = across * heads * kThreads;
  for (uint at = (GROUP.y * across + GROUP.x) * kThreads + THREAD; at < run.drafted * width; at += threads)
    to.at[run.drafted_to * width + at] = from.at[first + at];
}
