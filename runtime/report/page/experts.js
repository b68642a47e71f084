// How evenly each layer's tokens are spread over its experts.

// White is the mean, red a busy expert and blue an idle one; both are full at a factor of four.
function loadColour(ratio) {
  const depth = Math.min(1, Math.abs(Math.log2(ratio)) / 2);
  return `color-mix(in srgb, ${ratio > 1 ? kColours.link : kColours.forward} ${100 * depth}%, white)`;
}

function loadTable({layers}) {
  const rows = Object.entries(layers).map(([name, counts]) => ({name, counts, even: mean(counts) || 1}));
  const cells = ({name, counts, even}) => element('div', {className: 'bar'}, counts.map((count, expert) => {
    const cell = element('div', {style: `flex:1;background:${loadColour(count / even)}`});
    return withTip(
        cell,
        () => `${name}, expert ${expert}\n${formatWhole(count)} tokens, ${
            (count / even).toFixed(2)} × the mean`);
  }));
  return table(
      [
        ['Layer', (row) => row.name],
        ['Experts', cells, 'widest'],
        ['Busiest / mean', (row) => (largest(row.counts) / row.even).toFixed(2), 'number'],
        [
          'Unused', (row) => `${row.counts.filter((count) => count === 0).length} of ${row.counts.length}`,
          'number'
        ],
      ],
      rows);
}

function expertsSection(runs) {
  const options = runs.flatMap((run) => [...run.curves.expert_loads].reverse().map((load) => {
    return [load, `${runs.length > 1 ? `${run.name}, ` : ''}step ${formatWhole(load.step)}`];
  }));
  if (options.length === 0) return null;
  const shown = element('div', {}, loadTable(options[0][0]));
  return section(
      'experts', 'Load of the experts',
      element(
          'p', {},
          chooser(
              'Tokens that chose each expert in', options, (load) => shown.replaceChildren(loadTable(load)))),
      shown,
      note('White is the mean of a layer. Full red is four times that, and full blue a quarter or less.'));
}
