// Schedules or runs, side by side.

// Each case's first pipeline, all on one scale.
function smallTimelines(cases) {
  const view = {start: 0, end: largest(cases.map((measured) => endOfStep(measured.timeline)))};
  return element('div', {className: 'two'}, cases.map((measured) => {
    const drawing = new LaneCanvas(view, `The measured step of ${measured.title}`),
          width = ranksPerStage(measured);
    const {rows} = measured.timeline,
          pipeline = rows.filter((row) => row.rank % width === rows[0].rank % width);
    drawing.isBare = true;
    showMeasured(drawing, measured, pipeline, Math.min(96, 12 * pipeline.length));
    return element(
        'div', {}, note(`${measured.title}: ${formatMs(measured.diagnosis.step_ms)}`),
        drawWhenSized(drawing));
  }));
}

// `cases` are sorted, fastest first.
function comparisonSection(cases) {
  const longest = largest(cases.map((measured) => mean(measured.ranks.map((rank) => rank.step_ms))));
  const bar = (measured) =>
      stackedBar(measured.title, partsOf(kTimeParts, measured.ranks), longest, formatMs);
  return section(
      'comparison', 'Side by side',
      table(
          [
            ['', (measured) => measured.title],
            ['mean over ranks', bar, 'wide'],
            ['step', (measured) => formatMs(measured.step_ms), 'number'],
            ['tokens/s', (measured) => formatWhole(measured.tokens_per_s), 'number'],
            [
              'of the fastest', (measured) => formatShare(measured.tokens_per_s / cases[0].tokens_per_s),
              'number'
            ],
            ['memory', (measured) => formatBytes(peakMemory(measured)), 'number'],
            ['bound by', (measured) => kCauses[measured.diagnosis.findings[0].cause][0]],
          ],
          cases),
      legendOf(kTimeParts, cases.flatMap((measured) => measured.ranks)), smallTimelines(cases));
}

function settingsSection(allRuns) {
  const runs = allRuns.filter((run) => run.settings);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const valuesOf = (key) => runs.map((run) => String(run.settings[key] ?? ''));
  const tableOf = (shown) => table(
      [
        ['flag', (key) => `--${key.replaceAll('_', '-')}`],
        ...runs.map((run, index) => [run.name, (key) => valuesOf(key)[index]]),
      ],
      shown);
  const differing = keys.filter((key) => key !== 'output_dir' && new Set(valuesOf(key)).size > 1);
  return runs.length > 0 &&
      section(
             'settings', 'Settings', differing.length > 0 && tableOf(differing),
             folded('All flags', () => tableOf(keys.filter((key) => valuesOf(key).some(Boolean)))));
}
