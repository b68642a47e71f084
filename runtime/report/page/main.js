// Puts the page together.

function fileLink(path, text) {
  return element('a', {href: `./${path.split('/').map(encodeURIComponent).join('/')}`}, text);
}

function describeRun(run, isAlone) {
  const {settings, curves, cases} = run, facts = [];
  if (cases.length > 0) {
    const {ranks, label} = cases[0], data = settings.data_parallel_size,
                  tensor = settings.tensor_parallel_size;
    const {micro_batches: count, micro_batch_size: size, seq_length: tokens} = settings;
    const grid = `${data} data × ${ranks.length / data / tensor} pipeline × ${tensor} tensor`;
    facts.push(settings.model, `${ranks.length} × ${ranks[0].device}`, data * tensor > 1 && grid);
    facts.push(
        cases.length === 1 && label, `${count} micro-batches × ${size} × ${tokens} tokens`,
        settings.sequence_slices > 1 && `${settings.sequence_slices} slices`, settings.precision);
  } else {
    facts.push('no timings yet');
  }
  if (curves.steps > 0) facts.push(`up to step ${formatWhole(curves.last_step)}`);
  if (curves.skipped > 0) facts.push(`${curves.skipped} updates skipped`);
  return note(
      !isAlone && element('b', {}, `${run.name}: `), facts.filter(Boolean).join(' · '),
      run.trace && [' · ', fileLink(run.trace, 'trace for Perfetto')]);
}

function buildPage({runs, merged_trace: mergedTrace}) {
  const isAlone = runs.length === 1;
  const titled = (run) =>
      run.cases.map((one) => ({...one, title: isAlone ? one.label : `${run.name}: ${one.label}`}));
  const cases = runs.flatMap(titled).sort((a, b) => b.tokens_per_s - a.tokens_per_s);
  const opening = element('div'), details = element('div');
  const showCase = (measured) => {
    opening.replaceChildren(diagnosisSection(measured));
    details.replaceChildren(timelineSection(measured), breakdownSection(measured), memorySection(measured));
  };
  if (cases.length > 0) showCase(cases[0]);
  document.title = `${isAlone ? runs[0].name : `${runs.length} runs`} · eagerpipe`;
  const page =
      element('div', {}, element('h1', {}, document.title), runs.map((run) => describeRun(run, isAlone)));
  if (mergedTrace)
    page.append(note('Runs overlapped in time: ', fileLink(mergedTrace, 'their traces on one clock')));
  if (cases.length > 1) {
    const choice = chooser('Fastest first; look at', cases.map((one) => [one, one.title]), showCase);
    page.append(element('p', {id: 'case'}, choice));
  }
  page.append(...[opening, cases.length > 1 && comparisonSection(cases), details, curvesSection(runs),
                  expertsSection(runs), settingsSection(runs)]
                  .filter(Boolean));
  return page;
}

document.querySelector('main').append(buildPage(JSON.parse(document.getElementById('data').textContent)));
