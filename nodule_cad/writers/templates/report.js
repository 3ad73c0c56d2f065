
const paragraph = document.querySelector("#paragraph"), copyStatus = document.querySelector("#copy-status");

// Return whether the paragraph was copied. `navigator.clipboard` does not exist on pages served over plain HTTP.
function copyParagraph() {
  let isWritten = false;
  const writePlainText = event => {
    event.clipboardData.setData("text/plain", paragraph.textContent);
    event.preventDefault();
    isWritten = true;
  };
  getSelection().selectAllChildren(paragraph);
  document.addEventListener("copy", writePlainText);
  const isExecuted = document.execCommand?.("copy");
  document.removeEventListener("copy", writePlainText);
  return isExecuted && isWritten;
}

document.querySelector("#copy").addEventListener("click", () => {
  const isCopied = copyParagraph();
  copyStatus.className = isCopied ? "state" : "alarm";
  copyStatus.textContent = isCopied ? "Copied." : "Not copied: the clipboard is unchanged. Press Ctrl+C to copy the selected text.";
});
// The clipboard can be overwritten once the page loses the focus.
for (const type of ["blur", "pagehide"]) addEventListener(type, () => {
  if (copyStatus.className === "state") copyStatus.textContent = "";
});

const sliders = document.querySelectorAll("input[type=range]");

function showSlice(slider) {
  const figure = slider.closest("figure"), index = slider.value - slider.min;
  figure.querySelector("g").setAttribute("transform", `translate(0 ${-index * PIXELS})`);
  figure.querySelector("output").textContent = slider.dataset.captions.split("|")[index];
}

// On paper, each picture is the one through the nodule's middle.
function backToTheMiddle() {
  for (const slider of sliders) {
    slider.value = 0;
    showSlice(slider);
  }
}

for (const slider of sliders) slider.addEventListener("input", () => showSlice(slider));
addEventListener("beforeprint", backToTheMiddle);
matchMedia("print").addEventListener("change", backToTheMiddle);
