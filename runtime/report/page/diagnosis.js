// The opening section: what bounds the step, and what would help.

const kCauses = {
  stage: ['jobs', kColours.forward],
  link: ['links', kColours.link],
  tensor_group: ['tensor-parallel collectives', kColours.tensorParallel],
  replicas: ['data-parallel collectives', kColours.dataParallel],
  optimizer: ['optimizer', kColours.optimizer],
  data: ['reading data', kColours.data],
  host: ['hosts', kColours.waiting],
};

function criticalPathBar(diagnosis) {
  const parts =
      Object.entries(kCauses)
          .map(([key, [label, colour]]) => ({label, colour, value: diagnosis.critical_path_ms[key]}))
          .filter((part) => part.value > diagnosis.step_ms / 1000);
  const withShare = (part) =>
      ({...part, label: `${part.label} ${formatShare(part.value / diagnosis.step_ms)}`});
  return element(
      'div', {},
      element('h3', {}, `The critical path of step ${diagnosis.step}: ${formatMs(diagnosis.step_ms)}`),
      stackedBar('Critical path', parts, diagnosis.step_ms, formatMs), legend(parts.map(withShare)));
}

function changesTable(changes) {
  return element(
      'div', {id: 'changes'}, element('h3', {}, 'Other flags: measured, or predicted at the measured costs'),
      table(
          [
            [
              'add these flags',
              (change) => [element('code', {}, change.flags), change.caveat && ` ${change.caveat}`]
            ],
            ['step', (change) => formatMs(change.step_ms), 'number'],
            ['tokens/s', (change) => `+${formatShare(change.gain)}`, 'number'],
            ['memory', (change) => formatBytes(change.peak_memory_bytes), 'number'],
            ['basis', (change) => change.measured ? 'measured' : 'predicted'],
          ],
          changes));
}

function keyFigures(measured) {
  const share = (key) => formatShare(mean(measured.ranks.map((rank) => rank[key] / rank.step_ms)));
  const figures = [
    ['median step', formatMs(measured.step_ms)],
    ['tokens a second', formatWhole(measured.tokens_per_s)],
    ...(measured.mfu ? [['MFU', formatShare(measured.mfu)]] : []),
    ['compute', share('compute_ms')],
    ['exposed communication', share('exposed_comm_ms')],
    ['idle', share('idle_ms')],
    ['memory of the fullest rank', formatBytes(peakMemory(measured))],
  ];
  return element('div', {className: 'figures'}, figures.map(([label, value]) => {
    return element('div', {}, element('b', {}, value), element('span', {className: 'note'}, label));
  }));
}

function diagnosisSection(measured) {
  const {diagnosis} = measured, [first, ...others] = diagnosis.findings;
  return section(
      'diagnosis', 'Diagnosis', element('p', {className: 'headline'}, first.headline),
      element('p', {}, prose(first.text)),
      others.map(
          (finding) => element('p', {}, element('b', {}, `${finding.headline}. `), prose(finding.text))),
      element('p', {className: 'advice'}, prose(diagnosis.advice)),
      element(
          'div', {className: 'two'}, element('div', {}, criticalPathBar(diagnosis), keyFigures(measured)),
          diagnosis.changes.length > 0 && changesTable(diagnosis.changes)));
}
