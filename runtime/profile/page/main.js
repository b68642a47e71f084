// Puts the page together.

function fileLink(path, text) {
  return element('a', {href: `./${path.split('/').map(encodeURIComponent).join('/')}`}, text);
}

function describeRun(run, isAlone) {
  const {settings, curves, cases} = run, facts = [];
  if (cases.length > 0) {
    const {ranks} = cases[0], data = settings.data_parallel_size, tensor = settings.tensor_parallel_size;
    const grid = data * tensor > 1 ? ` as ${data} data × ${ranks.length / data / tensor} pipeline × ${tensor} tensor` : '';
    facts.push(settings.model, `${ranks.length} × ${ranks[0].device}${grid}`, cases.length === 1 && cases[0].label,
        `${settings.micro_batches} micro-batches × ${settings.micro_batch_size} × ${settings.seq_length} tokens`,
        settings.precision);
  } else {
    facts.push('no timings yet');
  }
  if (curves.steps > 0) facts.push(`up to step ${formatWhole(curves.last_step)}`);
  if (curves.skipped > 0) facts.push(`${curves.skipped} updates skipped`);
  return note(!isAlone && element('b', {}, `${run.name}: `), facts.filter(Boolean).join(' · '),
              run.trace && [' · ', fileLink(run.trace, 'trace for Perfetto')]);
}

function buildPage({runs, merged_trace: mergedTrace}) {
  const isAlone = runs.length === 1;
  const cases = runs.flatMap((run) => run.cases.map((measured) => {
    return {...measured, title: isAlone ? measured.label : `${run.name}: ${measured.label}`};
  })).sort((a, b) => b.tokens_per_s - a.tokens_per_s);
  const opening = element('div'), details = element('div');
  const showCase = (measured) => {
    opening.replaceChildren(diagnosisSection(measured));
    details.replaceChildren(timelineSection(measured), breakdownSection(measured), memorySection(measured));
  };
  if (cases.length > 0) showCase(cases[0]);
  document.title = `${isAlone ? runs[0].name : `${runs.length} runs`} · eagerpipe`;
  return element('div', {},
      element('h1', {}, document.title), runs.map((run) => describeRun(run, isAlone)),
      mergedTrace && element('p', {}, 'Runs overlapped in time: ', fileLink(mergedTrace, 'their traces on one clock')),
      cases.length > 1 && element('p', {id: 'case'},
          chooser('Fastest first; look at', cases.map((measured) => [measured, measured.title]), showCase)),
      opening, cases.length > 1 && comparisonSection(cases), details, curvesSection(runs), settingsSection(runs));
}

document.querySelector('main').append(buildPage(JSON.parse(document.getElementById('data').textContent)));
