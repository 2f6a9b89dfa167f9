// Each form filters the articles beside it, by their kind and their text.
for (const form of document.forms) {
  const items = [...form.parentNode.querySelectorAll("article")].map((item) => [item, item.textContent.toLowerCase()]);
  form.onsubmit = () => false;
  form.oninput = () => {
    const words = form.words.value.toLowerCase(), kind = form.kind?.value;
    for (const [item, text] of items) item.hidden = !text.includes(words) || (!!kind && item.className !== kind);
    form.shown.value = `${items.filter(([item]) => !item.hidden).length} of ${items.length}`;
  };
  form.oninput();
}
