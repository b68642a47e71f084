// Time and memory, by rank.

// A part is its label, its colour, and where a rank keeps it.
const kTimeParts = [
  ['forward', kColours.forward, 'compute_parts_ms', 'forward'],
  ['backward', kColours.backward, 'compute_parts_ms', 'backward'],
  ['input gradient', kColours.inputGrad, 'compute_parts_ms', 'input_grad'],
  ['weight gradient', kColours.weightGrad, 'compute_parts_ms', 'weight_grad'],
  ['optimizer', kColours.optimizer, 'compute_parts_ms', 'optimizer'],
  ['exposed activations', kColours.link, 'exposed_comm_parts_ms', 'activations'],
  ['exposed gradients', kColours.gradientLink, 'exposed_comm_parts_ms', 'gradients'],
  ['exposed tied weights', kColours.tied, 'exposed_comm_parts_ms', 'tied_weights'],
  ['tensor-parallel collectives', kColours.tensorParallel, 'exposed_comm_parts_ms', 'tensor_group'],
  ['data-parallel collectives', kColours.dataParallel, 'exposed_comm_parts_ms', 'replicas'],
  ['waiting for data', kColours.data, 'idle_parts_ms', 'data'],
  ['waiting for a member', kColours.waiting, 'idle_parts_ms', 'collective_members'],
  ['idle', kColours.idle, 'idle_parts_ms', 'pipeline'],
];
const kMemoryParts = [
  ['weights and gradients', kColours.forward, 'memory_bytes', 'weights'],
  ['optimizer', kColours.optimizer, 'memory_bytes', 'optimizer'],
  ['activations', kColours.inputGrad, 'memory_bytes', 'activations'],
  ['messages', kColours.link, 'memory_bytes', 'messages'],
  ['scratch', kColours.waiting, 'memory_bytes', 'scratch'],
];

const peakMemory = (measured) => largest(measured.ranks.map((rank) => rank.peak_memory_bytes));

// Means over `ranks`.
function partsOf(kinds, ranks) {
  return kinds.map(
      ([label, colour, group, key]) => ({label, colour, value: mean(ranks.map((rank) => rank[group][key]))}));
}

const legendOf = (kinds, ranks) => legend(partsOf(kinds, ranks).filter((part) => part.value > 0));

// A table with a bar in each row. Many ranks become a chart of columns, and the table folds away.
function byRank(ranks, kinds, totalKey, format, before, after) {
  const full = largest(ranks.map((rank) => rank[totalKey]));
  const bar = (rank, side) => stackedBar(
      `rank ${rank.rank} on ${rank.host}: ${format(rank[totalKey])}`, partsOf(kinds, [rank]), full, format,
      side);
  const makeTable = () => table(
      [
        ['rank', (rank) => rank.rank, 'number'], ...before, ['', (rank) => bar(rank, 'width'), 'wide'],
        ...after
      ],
      ranks);
  if (ranks.length <= 16) return [makeTable(), legendOf(kinds, ranks)];
  return [
    note(`The tallest is ${format(full)}.`),
    element(
        'div', {className: ranks.length <= 128 ? 'columns spaced' : 'columns'},
        ranks.map((rank) => bar(rank, 'height'))),
    element(
        'div', {className: 'ends note'}, element('span', {}, 'rank 0'),
        element('span', {}, `rank ${ranks.length - 1}`)),
    legendOf(kinds, ranks),
    folded('As a table', makeTable),
  ];
}

function hiddenCell(rank) {
  const parts = Object.entries(rank.hidden_comm_parts_ms).filter(([, ms]) => ms > 0);
  const lines = parts.map(([kind, ms]) => `${kind.replace('_', ' ')}: ${formatMs(ms)}`);
  return withTip(
      element('span', {}, formatMs(rank.hidden_comm_ms)), () => ['Beside compute', ...lines].join('\n'));
}

function breakdownSection(measured) {
  const time = (title, key) => [title, (rank) => formatMs(rank[key]), 'number'];
  const place =
      ['data, pipeline, tensor', (rank) => `${rank.data_rank}, ${rank.pipeline_rank}, ${rank.tensor_rank}`];
  return section(
      'breakdown', 'Where each rank\'s median step goes',
      byRank(
          measured.ranks, kTimeParts, 'step_ms', formatMs,
          [
            ['host', (rank) => rank.host],
            ranksPerStage(measured) > 1 ? place : ['device', (rank) => rank.device]
          ],
          [
            time('step', 'step_ms'), time('compute', 'compute_ms'), time('exposed', 'exposed_comm_ms'),
            time('idle', 'idle_ms'), ['hidden', hiddenCell, 'number']
          ]),
      note(
          'Communication counts only while data is on the wire; waiting for a peer is idle. Hidden communication ' +
          'runs beside compute, and is not in the bar.'));
}

// Of a few ranks, evenly spread over the pipeline.
function liveMemoryChart(measured) {
  const rows = [...new Map(measured.timeline.rows.map((row) => [row.pipeline_rank, row])).values()];
  const count = Math.min(rows.length, kSeriesColours.length);
  const series = Array.from({length: count}, (_, i) => {
    const row = rows[Math.round(i * (rows.length - 1) / Math.max(1, count - 1))], points = [];
    for (let at = 0; at < row.memory.length; at += 3)
      points.push({x: row.memory[at], y: (row.memory[at + 1] + row.memory[at + 2]) / 2 ** 20});
    return {
      label: `rank ${row.rank}`,
      colour: kSeriesColours[i],
      points: [...points, {x: row.whole[1], y: 0}]
    };
  });
  return lineChart(
      `Live activations and messages in step ${measured.timeline.step}, in MiB`, series,
      {formatX: (ms) => `${formatNumber(ms)} ms`, isStepped: true, fromZero: true, width: 1240});
}

function memorySection(measured) {
  const bytes = (title, key) => [title, (rank) => formatBytes(rank[key]), 'number'];
  return section(
      'memory', 'Memory',
      byRank(
          measured.ranks, kMemoryParts, 'peak_memory_bytes', formatBytes, [['layers', (rank) => rank.layers]],
          [
            ['activations', (rank) => formatBytes(rank.memory_bytes.activations), 'number'],
            bytes('arena', 'peak_memory_bytes'),
            ...(measured.ranks[0].device_memory_bytes ? [bytes('on its GPU', 'device_memory_bytes')] : []),
          ]),
      liveMemoryChart(measured));
}
